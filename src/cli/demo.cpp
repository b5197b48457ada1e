#include <fmt/format.h>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/fitted_run.h"
#include "cli/options.h"
#include "cli/own_python.h"
#include "launch/scratch.h"
#include "report/check_report.h"
#include "report/fit_report.h"
#include "report/verify_report.h"

namespace oomless::cli::demo_command {
namespace {

CheckedRun check_example(const launch::VirtualRun& run, const std::vector<std::string>& remarks) {
  try {
    return check_run(run, remarks);
  } catch (const ScriptFailure& failure) {
    throw ScriptFailure(fmt::format(
        "{}\n\nThe demo needs a Python that has a CUDA build of torch: name it with --python.", failure.what()));
  }
}

void show_command(std::string_view name, std::string_view options, const std::vector<std::string>& command) {
  write_file("-", fmt::format("$ oomless {} {}-- {}\n\n", name, options, shell_words(command)));
}

// Reports end by suggesting the next command, which the demo runs itself.
void show_report(const std::string& text) { write_file("-", text.substr(0, text.rfind("\nNext: ")) + "\n"); }

int demo(const std::string& python) {
  RunOptions options;
  options.gpu = "rtx3060";
  options.command = {python.empty() ? own_python() : python, parts_folder() / "examples/diffusion_unet.py"};
  const report::Style style = report::Style::for_stdout();
  std::vector<std::string> remarks;
  launch::VirtualRun run = options.resolve(remarks);

  show_command("check", options.as_typed(), run.command);
  CheckedRun checked = check_example(run, remarks);
  show_report(report::check_text(checked.trace, checked.result, style));

  show_command("fit", "--exact " + options.as_typed(), run.command);
  const FittedRun fitted = fit_run(run, std::move(checked), {.exact_only = true}, remarks);
  show_report(report::fit_text(fitted.unplanned.trace, fitted.unplanned.result, fitted.fitting, "plan.json", style));
  if (!fitted.fitting.found) return kNo;

  const launch::Scratch folder;
  run.plan = folder.path() / "plan.json";
  write_file(*run.plan, plan::plan_text(fitted.fitting.proposal.plan));
  run.command.insert(run.command.end(), {"--size", "16", "--batch", "2", "--width", "16"});
  show_command("verify", "--plan plan.json --steps 3 ", run.command);
  const verify::Verification verification = verify::verify({.run = run, .follow = false});
  write_file("-", report::verify_text(verification, style));
  return verification.comparison.equal() ? kYes : kNo;
}

const Registration kRegistration(90, "demo", "Try it on a small diffusion UNet that does not fit its card",
                                 [](CommandLine& line) -> Action {
                                   auto python = std::make_shared<std::string>();
                                   line.option("--python", "PATH", *python, "A Python that has a CUDA build of torch");
                                   return [python] { return demo(*python); };
                                 });

}  // namespace
}  // namespace oomless::cli::demo_command

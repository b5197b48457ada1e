#include "verify/verify.h"

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "cli/checked_run.h"
#include "cli/options.h"
#include "launch/ways.h"
#include "plan/plan.h"
#include "report/html.h"
#include "report/verify_report.h"

namespace oomless::cli::verify_command {
namespace {

struct Options {
  RunOptions run;
  OutputOptions output;
  std::string plan, against;
  bool on_cpu = false, whole = false, parts = false;
};

// A script may choose its precision by the card, as PyTorch chooses its kernels.
void take_the_plans_card(launch::VirtualRun& run) {
  if (!run.plan) return;
  const auto planned = std::ranges::find(known_cards(), plan::read_plan(*run.plan).card, &Card::name);
  if (planned == known_cards().end()) return;
  const Bytes capacity = run.card.capacity;  // the unplanned run needs more than the plan's card has
  run.card = *planned;
  run.card.capacity = capacity;
}

verify::Request request_of(const Options& options) {
  if (!options.plan.empty() && !options.against.empty()) throw UserError("Give either --plan or --against, not both.");
  if (options.run.resume || !options.run.until.empty()) {
    throw UserError("`oomless verify` takes --steps to say how far to go, so --resume and --until do not apply.");
  }
  if (options.parts && (options.whole || !options.against.empty())) {
    throw UserError("--parts tests a plan block by block, so it goes with neither --whole nor --against.");
  }
  std::vector<std::string> remarks;
  verify::Request request{options.run.resolve(remarks)};
  if (options.run.steps > 0) request.steps = options.run.steps;
  request.follow = options.run.steps == 0;
  if (options.whole) request.extent = verify::Extent::whole;
  if (options.parts) request.extent = verify::Extent::parts;
  const auto is_card = [](const std::filesystem::path& device) { return std::isdigit(device.string().back()) != 0; };
  request.on_real_gpu = !options.on_cpu && std::ranges::any_of(launch::gpu_devices(), is_card);
  if (!options.against.empty()) {
    request.against = {"/bin/sh", "-c", options.against};
  } else if (!options.plan.empty() || std::filesystem::exists("plan.json")) {
    request.run.plan = options.plan.empty() ? "plan.json" : options.plan;
  } else {
    throw UserError("Nothing to verify: there is no plan.json here. Give --plan FILE or --against 'COMMAND'.");
  }
  if (options.run.gpu.empty() && !request.on_real_gpu) take_the_plans_card(request.run);
  return request;
}

int run(const Options& options) {
  options.output.validate();
  verify::Verification result;
  try {
    result = verify::verify(request_of(options));
  } catch (const verify::ScriptFailed& failure) {
    throw ScriptFailure(failure.what());
  }
  options.output.write(
      report::verify_text(result, report::Style::for_stdout()), [&] { return report::verify_json(result); },
      [&] { return report::text_html("oomless verify", report::verify_text(result, {})); });
  const verify::Verdict verdict = result.verdict();
  return verdict == verify::Verdict::equal ? kYes : verdict == verify::Verdict::not_equal ? kNo : kCannot;
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<Options>();
  line.option("--plan", "FILE", options->plan, "The plan to test; by default plan.json");
  line.option("--against", "COMMAND", options->against, "Compare with another command, such as a patched script");
  line.flag("--cpu", options->on_cpu, "Compute on the CPU, although this machine has a GPU");
  line.flag("--whole", options->whole, "Compute the whole run, however slow that is");
  line.flag("--parts", options->parts, "Compute each kind of planned block alone, as for a run that is too large");
  options->run.declare(line);
  options->output.declare(line);
  return [options] { return run(*options); };
}

const Registration kRegistration(40, "verify", "Prove with real numbers that a plan or a patch trains the same model",
                                 declare);

}  // namespace
}  // namespace oomless::cli::verify_command

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/secrets.h"
#include "base/text.h"
#include "cli/checked_run.h"
#include "cli/options.h"
#include "launch/scratch.h"
#include "plan/events.h"
#include "plan/plan.h"
#include "report/check_report.h"
#include "report/html.h"
#include "report/timeline_report.h"

namespace oomless::cli::check_command {
namespace {

struct CheckOptions {
  RunOptions run;
  OutputOptions output;
  std::string plan, trace, perfetto;
  bool compute_all = false;
};

std::string next_step(const CheckOptions& options, const analysis::Result& result) {
  if (!result.oom || result.oom->extrapolated) return "";
  return fmt::format("\nNext: oomless fit {}-- {}\n", options.run.as_typed(),
                     printable(shell_words(masked(options.run.command))));
}

void write_report(const CheckOptions& options, const CheckedRun& checked) {
  options.output.write(
      report::check_text(checked.trace, checked.result, report::Style::for_stdout()) +
          next_step(options, checked.result),
      [&] { return report::json_text(report::check_json(checked.trace, checked.result)); },
      [&] { return report::check_html(checked.trace, checked.result); });
}

int check(const CheckOptions& options) {
  std::vector<std::string> remarks;
  launch::VirtualRun run = options.run.resolve(remarks);
  options.output.validate(
      {{"--trace", options.trace, FileKind::trace}, {"--perfetto", options.perfetto, FileKind::perfetto}});
  if (options.perfetto == "-") throw UserError("--perfetto needs a file name.");
  if (options.trace == "-") throw UserError("--trace needs a file name.");
  if (!options.trace.empty()) run.trace_file = options.trace;
  if (!options.plan.empty()) {
    remarks.push_back(fmt::format("With the plan {}: {}.", options.plan,
                                  format_plural(std::ssize(plan::read_plan(options.plan).fixes), "fix", "fixes")));
    run.plan = options.plan;
  }
  run.compute_all = options.compute_all;
  const launch::Scratch folder;
  run.events_file = folder.path() / "events";

  try {
    CheckedRun checked = check_run(run, remarks);
    for (std::string& remark : plan::remarks_on_giving_way(plan::read_events(folder.path() / "events"))) {
      checked.result.coverage.remarks.push_back(std::move(remark));
    }
    write_report(options, checked);
    if (!options.perfetto.empty()) write_file(options.perfetto, report::perfetto_json(checked.trace, checked.result));
    return checked.result.fits ? kYes : kNo;
  } catch (const InterruptedCheck& interruption) {
    write_report(options, *interruption.so_far);
    throw launch::Interrupted{interruption.signal};
  }
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<CheckOptions>();
  options->run.declare(line);
  line.option("--plan", "FILE", options->plan, "Check with this plan applied");
  line.option("--trace", "FILE", options->trace, "Keep the recording, for `explain` and `diff`");
  line.option("--perfetto", "FILE", options->perfetto, "Write the simulated step for ui.perfetto.dev");
  line.flag("--compute-all", options->compute_all, "Do all arithmetic for real, on the CPU; for small sizes");
  options->output.declare(line);
  return [options] { return check(*options); };
}

const Registration kRegistration(10, "check", "Say whether a command fits a card, and what it needs", declare);

}  // namespace

}  // namespace oomless::cli::check_command

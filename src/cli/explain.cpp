#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "analysis/analyse.h"
#include "base/error.h"
#include "base/files.h"
#include "cli/options.h"
#include "cli/recordings.h"
#include "report/check_report.h"
#include "report/html.h"
#include "report/log_report.h"
#include "report/timeline_report.h"
#include "trace/snapshot/snapshot.h"

namespace oomless::cli::explain_command {
namespace {

struct Options {
  std::string file, snapshot, perfetto;
  OutputOptions output;
};

int explain_log(Input& input, const Options& options) {
  if (!options.snapshot.empty() || !options.perfetto.empty()) {
    throw UserError(fmt::format("{} needs a trace, and {} is text.",
                                options.snapshot.empty() ? "--perfetto" : "--snapshot", input.name()));
  }
  if (input.peek(1).empty()) throw UserError(fmt::format("Nothing to explain: {} is empty.", input.name()));
  const oomlog::Log log = oomlog::read_log(input);
  options.output.write(
      report::log_text(log, report::Style::for_stdout()), [&] { return report::json_text(report::log_json(log)); },
      [&] { return report::text_html("Errors in " + input.name(), report::log_text(log, {})); });
  return log.errors.empty() ? kNo : kYes;
}

int explain_recording(Input& input, const Options& options) {
  const CheckedRun run = read_recording(input);
  if (!options.snapshot.empty()) {
    write_file(options.snapshot, trace::export_snapshot(run.trace.processes[run.result.worst_device().process]));
  }
  if (!options.perfetto.empty()) write_file(options.perfetto, report::perfetto_json(run.trace, run.result));
  options.output.write(
      report::check_text(run.trace, run.result, report::Style::for_stdout()),
      [&] { return report::json_text(report::check_json(run.trace, run.result)); },
      [&] { return report::check_html(run.trace, run.result); });
  return kYes;
}

int explain(const Options& options) {
  require_distinct(options.file, {options.output.json, options.output.html, options.snapshot, options.perfetto});
  options.output.validate(
      {{"--snapshot", options.snapshot, FileKind::snapshot}, {"--perfetto", options.perfetto, FileKind::perfetto}});
  if (options.perfetto == "-") throw UserError("--perfetto needs a file name.");
  if (options.snapshot == "-") throw UserError("--snapshot writes a binary file. Give it a name.");
  if (options.file == "-" && ::isatty(STDIN_FILENO)) std::fputs("Paste the error, then press Ctrl-D.\n", stderr);
  Input input = Input::open(options.file);
  return is_recording(input) ? explain_recording(input, options) : explain_log(input, options);
}

Action declare(CommandLine& line) {
  auto options = std::make_shared<Options>();
  line.option("file", "FILE|-", options->file, "An error log, a PyTorch memory snapshot or a trace");
  line.option("--snapshot", "FILE", options->snapshot, "Write the trace as a snapshot for pytorch.org/memory_viz");
  line.option("--perfetto", "FILE", options->perfetto, "Write the trace's simulated step for ui.perfetto.dev");
  options->output.declare(line);
  return [options] { return explain(*options); };
}

const Registration kRegistration(50, "explain", "Say why a run failed, from its log, snapshot or trace", declare);

}  // namespace
}  // namespace oomless::cli::explain_command

#include "analysis/sweep.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/secrets.h"
#include "base/strings.h"
#include "cli/checked_run.h"
#include "cli/options.h"
#include "report/check_report.h"
#include "report/html.h"
#include "report/sweep_report.h"

namespace oomless::cli::sweep_command {
namespace {

struct Options {
  RunOptions run;
  OutputOptions output;
  std::vector<std::string> vary;
};

std::string last_line(std::string_view text) {
  text = trimmed(text, " \n");
  return std::string(trimmed(text.substr(text.rfind('\n') + 1)));
}

int sweep(const Options& options) {
  std::vector<analysis::Setting> settings;
  settings.reserve(options.vary.size());
  for (const std::string& text : options.vary) settings.push_back(analysis::Setting::parse(text));
  require_placeholders(options.run.command, settings);
  options.output.validate();
  std::vector<std::string> remarks;
  const launch::VirtualRun base = options.run.resolve(remarks);

  bool first = true;
  const analysis::Sweep result = analysis::sweep(settings, base.card, [&](const analysis::Choice& choice) {
    launch::VirtualRun run = base;
    run.command = analysis::substituted(base.command, choice);
    remember_secrets(run.command);
    for (const auto& [name, value] : choice) run.progress_label += masked(fmt::format(" {}={}", name, value));
    // If even the first run fails, the command itself is at fault.
    const bool may_fail = !std::exchange(first, false);
    try {
      return analysis::Measurement::of(check_run(run).result);
    } catch (const ScriptFailure& failure) {
      if (!may_fail) throw;
      return analysis::Measurement{.failure = last_line(failure.what())};
    }
  });

  const auto text = [&](const report::Style& style) {
    std::string all = report::sweep_text(result, style);
    for (const std::string& remark : remarks) all += report::paragraph(remark, "");
    return all;
  };
  options.output.write(
      text(report::Style::for_stdout()), [&] { return report::json_text(report::sweep_json(result)); },
      [&] { return report::text_html("Which setting matters", text({})); });
  return result.anything_fits() ? kYes : kNo;
}

Action declare(CommandLine& line) {
  auto options = std::make_shared<Options>();
  line.repeated("--vary", "NAME=A,B,C", options->vary,
                "Values for {NAME} in the command; the first is used while other settings vary");
  options->run.declare(line);
  options->output.declare(line);
  return [options] { return sweep(*options); };
}

const Registration kRegistration(60, "sweep", "Show which of the command's own settings matter", declare);

}  // namespace
}  // namespace oomless::cli::sweep_command

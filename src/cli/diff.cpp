#include "analysis/diff.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/options.h"
#include "cli/recordings.h"
#include "report/check_report.h"
#include "report/diff_report.h"
#include "report/html.h"

namespace oomless::cli::diff_command {
namespace {

struct Options {
  std::string first, second;
  OutputOptions output;
};

CheckedRun read(const std::string& file, const OutputOptions& output) {
  require_distinct(file, {output.json, output.html});
  Input input = Input::open(file);
  return read_recording(input);
}

int diff(const Options& options) {
  options.output.validate();
  const CheckedRun first = read(options.first, options.output), second = read(options.second, options.output);
  const analysis::Diff result =
      analysis::diff(first.trace, first.result.worst_device(), second.trace, second.result.worst_device());
  const auto text = [&](const report::Style& style) {
    return report::diff_text(result, options.first, options.second, style);
  };
  options.output.write(
      text(report::Style::for_stdout()), [&] { return report::json_text(report::diff_json(result)); },
      [&] {
        return report::comparison_html(text({}), {options.first, first.trace, first.result},
                                       {options.second, second.trace, second.result});
      });
  return result.equal() ? kYes : kNo;
}

Action declare(CommandLine& line) {
  auto options = std::make_shared<Options>();
  line.option("before", "TRACE", options->first, "A trace or a PyTorch memory snapshot");
  line.option("after", "TRACE", options->second, "Another one");
  options->output.declare(line);
  return [options] { return diff(*options); };
}

const Registration kRegistration(70, "diff", "Show what two traces hold differently, by module and line", declare);

}  // namespace
}  // namespace oomless::cli::diff_command

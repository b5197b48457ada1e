#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <memory>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/command_line.h"
#include "cli/output_files.h"
#include "plan/registry.h"
#include "trace/reader.h"

namespace oomless::cli::slices_command {
namespace {

struct Options {
  std::string trace, memory, output;
};

// For each module, the coarsest slices that `fit` would consider.
std::vector<plan::Fix> possible_fixes(const trace::Trace& trace, Bytes budget) {
  const auto& process = *std::ranges::max_element(trace.processes, {}, [](const auto& one) { return one.ops.size(); });
  if (process.ops.empty()) throw UserError("This trace holds no operators. Record one with `oomless check --trace`.");
  const plan::Subject subject{process, process.blocks.empty() ? 0 : process.blocks.back().device, trace.card, 1,
                              budget};
  std::vector<plan::Fix> fixes;
  const plan::Survey survey(subject);
  for (const auto& [id, planning] : plan::registry()) {
    for (plan::Candidate& candidate : planning.describe ? planning.candidates(survey) : plan::Candidates()) {
      if (!fixes.empty() && fixes.back().id == candidate.fix.id && fixes.back().target == candidate.fix.target) {
        fixes.pop_back();
      }
      fixes.push_back(std::move(candidate.fix));
    }
  }
  return fixes;
}

int run(const Options& options) {
  require_replaceable({{"-o", options.output, FileKind::plan}});
  const trace::Trace trace = trace::read_trace(options.trace);
  if (trace.processes.empty()) throw UserError("This trace holds no process.");
  const Bytes budget = options.memory.empty() ? trace.card.capacity : parse_bytes(options.memory);
  const plan::Plan plan{shell_words(trace.command), trace.card.name, possible_fixes(trace, budget)};
  if (!options.output.empty()) write_file(options.output, plan::plan_text(plan));
  if (options.output != "-") {
    for (const plan::Fix& fix : plan.fixes)
      std::cout << printable(fix.target + ": " + plan::registry().at(fix.id).describe(fix)) << '\n';
    if (plan.fixes.empty()) std::cout << "No call that matters on " << format_bytes(budget) << " can be sliced.\n";
  }
  return plan.fixes.empty() ? kNo : kYes;
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<Options>();
  line.option("trace", "TRACE", options->trace, "From `oomless check --trace`");
  line.option("--memory", "SIZE", options->memory, "Leave out calls that are small beside this; by default the card");
  line.option("-o", "FILE", options->output, "Write them all as a plan, to pick from");
  return [options] { return run(*options); };
}

const Registration kRegistration(75, "slices", "List the calls in a trace that may be sliced", declare);

}  // namespace
}  // namespace oomless::cli::slices_command

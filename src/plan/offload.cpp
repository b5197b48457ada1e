// Offers to keep what a module saves for backward on the host.
#include <algorithm>

#include "plan/memory_model.h"
#include "plan/sources.h"

namespace oomless::plan {

Candidates offload_candidates(const Survey& survey) {
  constexpr double kSecondsPerTensor = 60e-6;  // on the host, for streams and events
  const trace::Process& process = survey.process;
  std::vector<std::vector<Id>> parts(process.modules.size());  // each called module and those below it
  for (Id part = 0; part < parts.size(); ++part) {
    if (survey.calls[part].empty()) continue;
    for (Id module = part; module != kNone; module = process.modules[module].parent) parts[module].push_back(part);
  }
  Candidates candidates;
  for (Id module = 0; module < process.modules.size(); ++module) {
    const std::string& name = process.modules[module].name;
    Candidate candidate{.fix = {.id = "offload_activations", .target = name},
                        .claims = {"outermost wrapper of " + name}};
    candidate.fix.options["window"] = offload_window(survey.subject.budget);
    bool worth_it = false;
    for (const Id id : training_calls(survey, module)) {
      const Span span{process.calls[id].first_op, process.calls[id].end_op};
      candidate.effect.offloaded.push_back(span);
      worth_it = worth_it || saves_enough(survey, span);
      for (Id op = span.first_op; op < span.end_op; ++op) {
        const auto is_moved = [&](Id block) { return survey.blocks[block].bytes >= kSmallestOffloaded; };
        candidate.effect.seconds +=
            kSecondsPerTensor * static_cast<double>(std::ranges::count_if(survey.ops[op].held, is_moved));
      }
    }
    if (!worth_it || candidate.effect.seconds == 0) continue;
    // One inside another adds nothing, and both would hide their copies behind the same computation.
    for (const Id part : parts[module]) candidate.claims.push_back("offloading of " + process.modules[part].name);
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

}  // namespace oomless::plan

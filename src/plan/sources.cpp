#include "plan/sources.h"

#include <algorithm>

#include "plan/slicing/slicing.h"

namespace oomless::plan {

Candidates all_candidates(const Survey& survey, bool exact_only) {
  Candidates all;
  for (const auto source : {autocast_candidates, load_candidates, bucket_candidates, optimizer_candidates,
                            idle_module_candidates, recompute_candidates, offload_candidates}) {
    std::ranges::move(source(survey), std::back_inserter(all));
  }
  if (exact_only) return all;
  for (const auto source : {slicing::sliced_calls, slicing::attention_by_rows}) {
    std::ranges::move(source(survey.subject), std::back_inserter(all));
  }
  return all;
}

bool uses_ddp(const trace::Process& process) {
  return std::ranges::any_of(process.modules,
                             [](const trace::Module& module) { return module.type == "DistributedDataParallel"; });
}

std::vector<Id> training_calls(const Survey& survey, Id module) {
  std::vector<Id> calls;
  if (survey.process.modules[module].name.find_first_of("<{},") != std::string::npos) return calls;
  Id busy_until = 0;
  for (const Id id : survey.calls[module]) {
    const trace::Call& call = survey.process.calls[id];
    const bool in_backward = survey.process.events[call.begin].phase == trace::Phase::backward;
    if (!call.grad_enabled || in_backward || call.begin < busy_until) continue;
    calls.push_back(id);
    busy_until = call.end;
  }
  return calls;
}

bool saves_enough(const Survey& survey, Span span) {
  constexpr Bytes kShareOfBudget = 4000;
  Bytes bytes = 0;
  for (Id op = span.first_op; op < span.end_op; ++op) {
    for (const Id block : survey.ops[op].held) bytes += survey.blocks[block].bytes;
    if (bytes > survey.subject.budget / kShareOfBudget) return true;
  }
  return false;
}

}  // namespace oomless::plan

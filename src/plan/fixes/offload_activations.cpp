// Offers to keep what a module saves for backward on the host.
#include <algorithm>

#include "plan/contract.h"
#include "plan/registry.h"

namespace oomless::plan::fixes::offload_activations {
namespace {

Candidates candidates_in(const Survey& survey) {
  constexpr double kSecondsPerTensor = 60e-6;  // on the host, for streams and events
  const trace::Process& process = survey.process;
  const Bytes smallest = integer_of("offload_activations", "min_bytes"), window = survey.subject.share_of_budget(32);
  std::vector<std::vector<Id>> parts(process.modules.size());  // each called module and those below it
  for (Id part = 0; part < parts.size(); ++part) {
    if (survey.calls[part].empty()) continue;
    for (Id module = part; module != kNone; module = process.modules[module].parent) parts[module].push_back(part);
  }
  Candidates candidates;
  for (Id module = 0; module < process.modules.size(); ++module) {
    const std::string& name = process.modules[module].name;
    Candidate candidate;
    candidate.fix = {.id = "offload_activations", .target = name, .options = {{"window", window}}};
    candidate.claims = {"outermost wrapper of " + name};
    bool worth_it = false;
    for (const Id id : survey.training_calls(module)) {
      const Span span{process.calls[id].first_op, process.calls[id].end_op};
      candidate.effect.offloaded.push_back({span, smallest, window});
      worth_it = worth_it || survey.saves_enough(span);
      for (Id op = span.first_op; op < span.end_op; ++op) {
        const auto is_moved = [&](Id block) { return survey.blocks[block].bytes >= smallest; };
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

}  // namespace

Planning planning() {
  return {.candidates = candidates_in, .copies_in = {trace::Phase::forward, trace::Phase::backward}};
}

}  // namespace oomless::plan::fixes::offload_activations

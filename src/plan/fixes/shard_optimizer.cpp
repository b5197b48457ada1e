// Offers to share the optimizer's state among DDP's ranks, each of which steps its part in groups.
#include "plan/contract.h"
#include "plan/registry.h"
#include "plan/search/optimizer_steps.h"

namespace oomless::plan::fixes::shard_optimizer {
namespace {

Candidates candidates_in(const Survey& survey) {
  if (survey.subject.ranks < 2 || !survey.uses_ddp()) return {};
  const OptimizerSteps steps(survey);
  if (steps.is_empty() || !steps.has_state()) return {};
  const Bytes broadcast_bytes = integer_of("shard_optimizer", "broadcast_bytes");
  Candidates candidates;
  for (const double share : {0.0, 0.5, 1.0}) {
    Fix grouping{.id = share > 0 ? "offload_optimizer" : "group_optimizer"};
    grouping.options["group_bytes"] = steps.group_bytes();
    if (share > 0 && share < 1) grouping.options["share"] = share;
    candidates.push_back(steps.candidate({.id = "shard_optimizer"}, {survey.subject.ranks, share, broadcast_bytes}));
    candidates.back().companions.push_back(std::move(grouping));
  }
  return candidates;
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::shard_optimizer

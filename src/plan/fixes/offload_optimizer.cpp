// Offers to keep the optimizer's state, or a share of it, in host memory or on disk.
#include "plan/registry.h"
#include "plan/search/optimizer_steps.h"

namespace oomless::plan::fixes::offload_optimizer {
namespace {

Candidates candidates_in(const Survey& survey) {
  constexpr int kShares = 8;
  const OptimizerSteps steps(survey);
  Candidates candidates;
  for (int count = 1; count <= kShares && !steps.is_empty() && steps.has_state(); ++count) {
    const double share = 1.0 * count / kShares;
    Fix fix{.id = "offload_optimizer", .options = {{"group_bytes", steps.group_bytes()}}};
    if (count < kShares) fix.options["share"] = share;
    candidates.push_back(steps.candidate(std::move(fix), {.offloaded = share}));
  }
  for (int count = 1; count <= kShares && !candidates.empty() && !survey.subject.disk.empty(); ++count) {
    const double share = 1.0 * count / kShares;
    Fix fix{.id = "offload_optimizer",
            .options = {{"group_bytes", steps.group_bytes()}, {"disk", survey.subject.disk}, {"disk_share", share}}};
    candidates.push_back(steps.candidate(std::move(fix), {.offloaded = 1, .on_disk = share}));
  }
  return candidates;
}

}  // namespace

Planning planning() {
  return {.candidates = candidates_in, .copies_in = {trace::Phase::optimizer, trace::Phase::load}};
}

}  // namespace oomless::plan::fixes::offload_optimizer

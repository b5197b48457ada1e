// Offers to step the optimizer in groups.
#include "plan/registry.h"
#include "plan/search/optimizer_steps.h"

namespace oomless::plan::fixes::group_optimizer {
namespace {

Candidates candidates_in(const Survey& survey) {
  const OptimizerSteps steps(survey);
  if (steps.is_empty()) return {};
  return {steps.candidate({.id = "group_optimizer", .options = {{"group_bytes", steps.group_bytes()}}}, {})};
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::group_optimizer

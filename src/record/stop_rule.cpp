#include "record/stop_rule.h"

namespace oomless::record {
namespace {

constexpr int kLeastSteps = 3, kLeastBackwardPasses = 12, kQuietSteps = 20, kMostSteps = 200;
constexpr int kStepsToMeasureGrowth = 9;
constexpr int kMostBackwardPassesInAStep = 2048;
// Long enough to see out a sampler of 1,000 steps and reach the decoder after it.
constexpr int kQuietPasses = 1200;
// A script that has built an optimizer is probably preparing its data, and training is what matters.
constexpr int kQuietPassesBeforeTraining = 20000;

}  // namespace

void StopRule::entered(trace::Phase phase) {
  // Before the first step there is no optimizer state, so a sanity check does not show validation's peak.
  if (phase == settings_.until && !steps_.empty()) awaited_phase_seen_ = true;
}

StopRule::Decision StopRule::backward_ended() {
  ++backward_passes_;
  passes_without_news_ = 0;
  if (++backward_passes_in_step_ < kMostBackwardPassesInAStep) return std::nullopt;
  return "no optimizer step came in " + std::to_string(kMostBackwardPassesInAStep) + " backward passes";
}

bool StopRule::still_growing() const {
  // The first step builds the optimizer's state, and the second starts with it.
  return steps() >= kLeastSteps && steps() < kStepsToMeasureGrowth && steps_.back().floor > steps_[1].floor;
}

StopRule::Decision StopRule::step_ended(const Step& step) {
  if (steps_.empty() || step.peak > steps_.back().peak) last_peak_step_ = steps() + 1;
  steps_.push_back(step);
  backward_passes_in_step_ = passes_without_news_ = 0;
  // The first step also sets things up, so it is not compared.
  if (steps() > 2 && step.shapes != steps_[1].shapes) shapes_vary_ = true;

  if (settings_.until && !awaited_phase_seen_) return std::nullopt;
  if (settings_.steps) return steps() >= settings_.steps ? Decision("--steps was reached") : std::nullopt;
  if (steps() >= kMostSteps) return "it had run " + std::to_string(steps()) + " steps";
  // An optimizer that steps without backward passes has none to wait for.
  const int passes = backward_passes_ ? backward_passes_ : steps();
  if (steps() < kLeastSteps || passes < kLeastBackwardPasses || still_growing()) return std::nullopt;
  if (!shapes_vary_) return "its steps were alike";
  if (steps() - last_peak_step_ < kQuietSteps) return std::nullopt;
  return std::to_string(kQuietSteps) + " steps brought no new peak";
}

StopRule::Decision StopRule::pass_ended(bool novel, bool may_train) {
  passes_without_news_ = novel ? 0 : passes_without_news_ + 1;
  if (settings_.until && !awaited_phase_seen_) return std::nullopt;
  const int patience = may_train && steps_.empty() ? kQuietPassesBeforeTraining : kQuietPasses;
  if (passes_without_news_ < patience) return std::nullopt;
  return std::to_string(patience) + " passes without training brought no new peak";
}

}  // namespace oomless::record

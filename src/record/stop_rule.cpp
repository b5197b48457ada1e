#include "record/stop_rule.h"

#include <algorithm>
#include <tuple>

#include "record/growth.h"
#include "trace/format.h"

namespace oomless::record {
namespace {

constexpr int kLeastSteps = 3, kLeastBackwardPasses = 12, kQuietSteps = 20, kMostSteps = 200;
constexpr int kStepsToMeasureGrowth = 9;
constexpr int kMostBackwardPassesInAStep = 2048;
// Long enough to see out a sampler of 1,000 steps and reach the decoder after it.
constexpr int kQuietPasses = 1200;
// A script that has built an optimizer is probably preparing its data, and training is what matters.
constexpr int kQuietPassesBeforeTraining = 20000;

// The bound has a fixed part, and a part that keeps its cost in proportion to that of a quick check.
constexpr std::int64_t kLeastWork = 1'000'000, kQuickChecksOfWork = 4;
constexpr std::int64_t kWorkToRepeat = 8, kCostlyWork = 100'000;
// The trainers of diffusers and transformers first save at step 500.
constexpr int kStepsToSeeASave = 512;
// The loop's own Python is not counted, so a step or a pass is charged at least this.
constexpr std::int64_t kLeastWorkOfAStep = 64, kWorkOfAPass = 8;

}  // namespace

void StopRule::entered(trace::Phase phase) {
  // Before the first step there is no optimizer state, so a sanity check does not show validation's peak.
  if (phase == settings_.until && steps()) ++awaited_entries_;
}

void StopRule::retract_validation() {
  if (settings_.until == trace::Phase::validation && awaited_entries_) --awaited_entries_;
}

StopRule::Decision StopRule::backward_ended() {
  ++backward_passes_;
  passes_without_news_ = 0;
  if (++backward_passes_in_step_ < kMostBackwardPassesInAStep) return std::nullopt;
  return Stop{"no optimizer step came in " + std::to_string(kMostBackwardPassesInAStep) + " backward passes"};
}

std::int64_t StopRule::bound() const {
  return settings_.work ? settings_.work : kLeastWork + kQuickChecksOfWork * work_to_warm_up_;
}

std::optional<StopRule::Growth> StopRule::growth() const {
  const std::optional<std::int64_t> bytes = lasting_growth(rounds());
  return bytes ? std::optional(Growth{*bytes, rounds().size() >= kRoundsToConfirmGrowth}) : std::nullopt;
}

// Growth that a few more steps would confirm or clear is worth as much work again, and so is a likely save.
bool StopRule::is_spent() const {
  // An earlier run has got to the last step, and this one records more on the way.
  if (work_ < bound() * (steps() < settings_.last_step ? kWorkToRepeat : 1)) return false;
  if (work_ >= 2 * bound()) return true;
  if (!settings_.work && steps() >= kStepsToSeeASave / 2 && steps() < kStepsToSeeASave) return false;
  return rounds().size() >= kRoundsToConfirmGrowth || !growth();
}

// A cheap run may as well go on, and growth must be followed to be judged.
bool StopRule::may_be_given_up() const { return settled_ && work_to_warm_up_ >= kCostlyWork && !growth(); }

bool StopRule::is_last_step() const { return settled_ && (is_spent() || is_given_up()); }

// The first step builds the optimizer's state, and the second starts with it.
bool StopRule::is_level() const {
  return steps() >= kLeastSteps && (steps() >= kStepsToMeasureGrowth || floors_.back() <= floors_[1]);
}

bool StopRule::is_warm() const { return is_level() && passes_of_training() >= kLeastBackwardPasses; }

void StopRule::weigh_first_steps() {
  if (steps() == 1) std::tie(work_at_first_step_, passes_at_first_step_) = std::pair(work_, passes_of_training());
  if (settled_ || is_costly_and_level_) return;
  work_to_warm_up_ = work_;
  const std::int64_t work = work_ - work_at_first_step_;
  is_costly_and_level_ = looks_ahead() && is_level() && work >= kCostlyWork;
  if (!is_costly_and_level_) return;
  // The passes that a quick check would still have run in full.
  const int left = std::max(kLeastBackwardPasses - passes_of_training(), 0);
  work_to_warm_up_ += work * left / std::max(passes_of_training() - passes_at_first_step_, 1);
}

std::optional<std::string> StopRule::why_settled() const {
  if (settings_.steps) return steps() >= settings_.steps ? std::optional("--steps was reached") : std::nullopt;
  if (steps() >= kMostSteps) return "it had run " + std::to_string(steps()) + " steps";
  if (!is_warm()) return std::nullopt;
  if (!shapes_vary_) return "its steps were alike";
  if (steps() - last_peak_step_ < kQuietSteps) return std::nullopt;
  return std::to_string(kQuietSteps) + " steps brought no new peak";
}

StopRule::Decision StopRule::once_settled(bool may_stop_for_work) const {
  if (settings_.until && awaited_entries_) {
    return Stop{settings_.steps ? *settled_ : std::string(trace::name(*settings_.until)) + " had been seen", true};
  }
  if (!settings_.until && !looks_ahead()) return Stop{*settled_};
  if (may_stop_for_work && is_given_up()) return Stop{std::string(trace::format::kFirstStepsSufficed), true};
  if (settings_.last_step && steps() >= settings_.last_step && !is_waiting())
    return Stop{std::string(trace::format::kNothingNewLater), true};
  if (!repeats_earlier_run() && rounds().size() > 1 && rounds().back() - rounds()[1] > settings_.capacity && growth())
    return Stop{"memory had grown by more than the card holds", true};
  if (!may_stop_for_work || !is_spent()) return std::nullopt;
  return Stop{"it had done the work of " + std::to_string(bound()) + " operators (--work)", true};
}

StopRule::Decision StopRule::step_ended(const Step& step) {
  floors_.push_back(step.floor);
  if (steps() == 1 || step.peak > peak_) last_peak_step_ = steps();
  peak_ = step.peak;
  work_ = work_at_step_ = std::max(work_, work_at_step_ + kLeastWorkOfAStep);
  backward_passes_in_step_ = passes_without_news_ = 0;
  // The first step also sets things up, so it is not compared.
  // Nor is one without a forward pass, which is counted afterwards when a new optimizer turns out to have taken over.
  if (steps() >= 2 && step.in_full && step.shapes != 0) {
    if (usual_shapes_ == 0) usual_shapes_ = step.shapes;
    shapes_vary_ = shapes_vary_ || step.shapes != usual_shapes_;
  }

  if (steps() == 1) settled_.reset();  // the passes before training say nothing about it
  weigh_first_steps();
  if (!settled_) settled_ = why_settled();
  // The trace ends with a step in full, at the level that memory has reached.
  return settled_ ? once_settled(step.in_full) : std::nullopt;
}

StopRule::Decision StopRule::pass_ended(bool novel, bool may_train, std::int64_t allocated) {
  ++passes_;
  work_ += kWorkOfAPass;
  if (!steps()) pass_floors_.push_back(allocated);
  passes_without_news_ = novel ? 0 : passes_without_news_ + 1;
  const int patience = may_train && !steps() ? kQuietPassesBeforeTraining : kQuietPasses;
  const bool is_quiet = passes_without_news_ >= patience;
  if (!looks_ahead() && !is_waiting()) {
    if (is_quiet) return Stop{std::to_string(patience) + " passes without training brought no new peak"};
    // A loop that keeps what it computes sets a peak in every pass.
    if (steps() || passes_ < kQuietPassesBeforeTraining || !growth()) return std::nullopt;
    return Stop{"memory was still growing after " + std::to_string(passes_) + " passes"};
  }
  // Between steps, the next step's end is the better place to stop, unless none comes.
  const bool no_step_comes = is_quiet || (steps() ? work_ - work_at_step_ >= bound() : passes_ >= patience);
  if (!no_step_comes || (settings_.until && awaited_entries_ && !is_spent())) return std::nullopt;
  if (!settled_ && !is_spent()) return std::nullopt;
  if (!settled_) settled_ = "no step came";
  return once_settled(true);
}

}  // namespace oomless::record

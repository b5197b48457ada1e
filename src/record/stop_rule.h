// Decides when a run has shown enough. It counts steps and work, never seconds, so that a result repeats.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trace/vocabulary.h"

namespace oomless::record {

class StopRule {
 public:
  struct Settings {
    int steps = 0;  // exactly so many, if not 0
    std::optional<trace::Phase> until;
    bool quick = false;     // stop as soon as the run has settled
    std::int64_t work = 0;  // the bound, if not 0
    int last_step = 0;      // if not 0, an earlier run has shown that nothing new comes after it
    std::int64_t capacity = INT64_MAX;
  };
  struct Step {
    std::uint64_t shapes = 0;  // a hash of the forward pass's shapes
    std::int64_t peak = 0;     // so far
    std::int64_t floor = 0;    // the least allocated during the step
    bool in_full = true;       // if not, `shapes` says nothing
  };
  struct Stop {
    std::string reason;
    bool ends_every_rank = false;
  };
  struct Growth {
    std::int64_t bytes = 0;  // a step, or a pass in a run without steps
    bool confirmed = false;
  };
  using Decision = std::optional<Stop>;

  explicit StopRule(Settings settings) : settings_(settings) {}

  void entered(trace::Phase phase);
  // What was last entered as validation has turned out to be training.
  void retract_validation();
  void add_work(std::int64_t operators) { work_ += operators; }
  // It has run out of memory, or its plan is not the one to keep. If costly, it then stops once it has settled.
  void will_not_do() { will_not_do_ = true; }
  Decision backward_ended();
  Decision step_ended(const Step& step);
  // One outermost module call, or graph replay. `novel`: it set a peak or ran a new module.
  Decision pass_ended(bool novel, bool may_train, std::int64_t allocated = 0);
  [[nodiscard]] Decision once_settled(bool may_stop_for_work) const;

  // Whether the run goes on after it has settled.
  [[nodiscard]] bool looks_ahead() const { return !settings_.steps && (!settings_.quick || settings_.until); }
  // The first steps, which build the optimizer's state and show the causes, are over. A quick check ends here.
  [[nodiscard]] bool has_settled() const { return settled_.has_value(); }
  // Costly steps are passed over before that, as whatever is new in a later one is recorded all the same.
  [[nodiscard]] bool may_pass_over() const { return (settled_ || is_costly_and_level_) && !is_last_step(); }
  // `will_not_do` would end it.
  [[nodiscard]] bool may_be_given_up() const;
  [[nodiscard]] bool repeats_earlier_run() const { return settings_.last_step != 0; }
  [[nodiscard]] std::int64_t work() const { return work_; }
  [[nodiscard]] double share_of_work() const { return static_cast<double>(work_) / static_cast<double>(bound()); }
  [[nodiscard]] std::optional<Growth> growth() const;
  [[nodiscard]] bool shapes_vary() const { return shapes_vary_; }
  [[nodiscard]] int steps() const { return static_cast<int>(floors_.size()); }
  [[nodiscard]] std::int64_t passes() const { return passes_; }

 private:
  [[nodiscard]] std::int64_t bound() const;
  [[nodiscard]] bool is_spent() const;
  [[nodiscard]] bool is_given_up() const { return will_not_do_ && may_be_given_up(); }
  [[nodiscard]] bool is_waiting() const { return settings_.until && !awaited_entries_; }
  [[nodiscard]] const std::vector<std::int64_t>& rounds() const { return steps() ? floors_ : pass_floors_; }
  [[nodiscard]] bool is_last_step() const;
  [[nodiscard]] int passes_of_training() const { return backward_passes_ ? backward_passes_ : steps(); }
  [[nodiscard]] bool is_level() const;
  [[nodiscard]] bool is_warm() const;
  void weigh_first_steps();
  [[nodiscard]] std::optional<std::string> why_settled() const;

  Settings settings_;
  std::vector<std::int64_t> floors_, pass_floors_;
  std::uint64_t usual_shapes_ = 0;
  std::int64_t peak_ = 0, work_ = 0, work_at_step_ = 0, passes_ = 0;
  std::int64_t work_at_first_step_ = 0, work_to_warm_up_ = 0;
  int passes_at_first_step_ = 0;
  std::optional<std::string> settled_;  // why a quick check would have stopped by now
  int backward_passes_ = 0, backward_passes_in_step_ = 0, last_peak_step_ = 0;
  int passes_without_news_ = 0, awaited_entries_ = 0;
  bool shapes_vary_ = false, is_costly_and_level_ = false, will_not_do_ = false;
};

}  // namespace oomless::record

// Decides when a run has shown its peak. It counts steps, never seconds, so that a result repeats.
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
  };
  struct Step {
    std::uint64_t shapes = 0;  // a hash of the forward pass's shapes
    std::int64_t peak = 0;     // so far
    std::int64_t floor = 0;    // the least allocated during the step
  };
  // Why to stop, if it is time.
  using Decision = std::optional<std::string>;

  explicit StopRule(Settings settings) : settings_(settings) {}

  void entered(trace::Phase phase);
  Decision backward_ended();
  Decision step_ended(const Step& step);
  // One outermost module call, or graph replay, outside training. `novel`: it set a peak or ran a new module.
  Decision pass_ended(bool novel, bool may_train);

  [[nodiscard]] bool shapes_vary() const { return shapes_vary_; }
  [[nodiscard]] int steps() const { return static_cast<int>(steps_.size()); }

 private:
  [[nodiscard]] bool still_growing() const;

  Settings settings_;
  std::vector<Step> steps_;
  int backward_passes_ = 0, backward_passes_in_step_ = 0, last_peak_step_ = 0;
  int passes_without_news_ = 0;
  bool shapes_vary_ = false, awaited_phase_seen_ = false;
};

}  // namespace oomless::record

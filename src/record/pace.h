// Decides which parts of a run are recorded in full, and which repeat what is known and can be passed over.
//
// Whatever the script does on the card has a signature: an operator or a module call, its shapes and its line. It is
// news if it has not been recorded, or only with less memory in use.
#pragma once

#include <cstdint>
#include <set>
#include <unordered_map>
#include <vector>

namespace oomless::record {

class Pace {
 public:
  struct Settings {
    bool enabled = false;
    std::set<std::int64_t> full_steps, full_passes;  // an earlier run has asked for these
    bool refreshes = true;
  };
  enum class Mode : std::uint8_t {
    in_full,
    over_steps,
    over_passes,  // a loop of model calls without gradients, inside a step that is otherwise recorded
  };
  enum class Kind : std::uint8_t { other, inference, training };
  struct Position {
    std::int64_t step = 1, pass = 0;  // passes are outermost module calls, over the whole run
    auto operator<=>(const Position&) const = default;
  };

  explicit Pace(Settings settings) : settings_(std::move(settings)) {}

  [[nodiscard]] bool enabled() const { return settings_.enabled; }
  [[nodiscard]] Mode mode() const { return mode_; }
  [[nodiscard]] Position position() const { return position_; }

  // `room` is what the card has left; not positive once the run has failed.
  void set_scale(std::int64_t peak, std::int64_t room);
  // Returns whether it is news. That, or a call for training, may end the passing over.
  bool saw(std::uint64_t signature, std::int64_t level, Kind kind);
  // For what cannot be recorded from where it is noticed.
  void saw_too_late(std::uint64_t signature, std::int64_t level);
  void pass_began() { ++position_.pass; }
  void step_ended(bool may_pass_over);
  void record_from_here() { mode_ = Mode::in_full; }

  // Memory is not what it would be had nothing been passed over, so another run should record this place in full.
  void ask_for_retake();
  // `with_levels` adds the places where memory stood higher than in anything that was recorded.
  [[nodiscard]] std::set<Position> retakes(bool with_levels) const;

 private:
  struct Sighting {
    std::int64_t recorded = 0, highest = 0;  // levels
    Position highest_at;
    std::int64_t streak = 0;  // to which `repeats` belongs
    int repeats = 0;
  };

  [[nodiscard]] std::int64_t precision() const;
  [[nodiscard]] std::int64_t tolerance() const;
  void keep_level(Sighting& sighting, std::int64_t level);

  Settings settings_;
  Mode mode_ = Mode::in_full;
  Position position_;
  std::unordered_map<std::uint64_t, Sighting> sightings_;
  std::set<Position> retakes_;
  std::int64_t peak_ = 0, room_ = 0, streak_ = 1, next_refresh_ = 64;
  int rises_ = 0;
  Position last_rise_{0, 0};
  bool news_in_step_ = false;
};

}  // namespace oomless::record

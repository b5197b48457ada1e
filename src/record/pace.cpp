#include "record/pace.h"

#include <algorithm>
#include <utility>

namespace oomless::record {
namespace {

constexpr std::int64_t kPeakPerPrecision = 256, kLeastPrecision = 64 << 10;
constexpr int kRepeatsBeforePassing = 4, kRisesPerDoubling = 3;
constexpr std::size_t kMostRetakes = 256, kMostLevelsToRetake = 4;

}  // namespace

void Pace::set_scale(std::int64_t peak, std::int64_t room) {
  peak_ = peak;
  room_ = room;
}

std::int64_t Pace::precision() const { return std::max(peak_ / kPeakPerPrecision, kLeastPrecision); }

// Memory that keeps rising would make every step news. So the rises that are recorded get further apart, and come
// closer again as the card fills, to show the step that fails.
std::int64_t Pace::tolerance() const {
  const std::int64_t widest = (room_ > 0 ? std::min(room_, peak_) : peak_) / 4;
  return std::max(precision(), std::min(precision() << std::min(rises_ / kRisesPerDoubling, 8), widest));
}

void Pace::keep_level(Sighting& sighting, std::int64_t level) {
  if (mode_ == Mode::in_full) sighting.recorded = std::max(sighting.recorded, level);
  if (level <= sighting.highest) return;
  sighting.highest = level;
  sighting.highest_at = position_;
}

bool Pace::saw(std::uint64_t signature, std::int64_t level, Kind kind) {
  const auto [entry, unseen] = sightings_.try_emplace(signature);
  Sighting& sighting = entry->second;
  const bool has_risen = !unseen && level > sighting.recorded + tolerance(), is_news = unseen || has_risen;
  if (has_risen && std::exchange(last_rise_, position_) != position_ && mode_ != Mode::in_full) ++rises_;
  const bool is_asked_for = kind != Kind::other && settings_.full_passes.contains(position_.pass + 1);
  if (is_news || is_asked_for || (kind == Kind::training && mode_ == Mode::over_passes)) mode_ = Mode::in_full;
  if (is_news || is_asked_for || kind == Kind::training) ++streak_;
  news_in_step_ = news_in_step_ || is_news;
  keep_level(sighting, level);

  if (kind == Kind::inference) {
    sighting.repeats = std::exchange(sighting.streak, streak_) == streak_ ? sighting.repeats + 1 : 0;
    if (mode_ == Mode::in_full && sighting.repeats >= kRepeatsBeforePassing) mode_ = Mode::over_passes;
  }
  return is_news;
}

void Pace::saw_too_late(std::uint64_t signature, std::int64_t level) { keep_level(sightings_[signature], level); }

void Pace::step_ended(bool may_pass_over) {
  ++streak_;
  ++position_.step;
  // What is passed over is believed to repeat. A step in full, ever more seldom, puts that to the test.
  const bool refresh = settings_.refreshes && position_.step >= next_refresh_;
  if (refresh) next_refresh_ *= 2;
  const bool in_full = std::exchange(news_in_step_, false) || refresh || !enabled() || !may_pass_over ||
                       settings_.full_steps.contains(position_.step);
  mode_ = in_full ? Mode::in_full : Mode::over_steps;
}

void Pace::ask_for_retake() {
  if (retakes_.size() < kMostRetakes) retakes_.insert(position_);
}

std::set<Pace::Position> Pace::retakes(bool with_levels) const {
  if (!with_levels) return retakes_;
  std::vector<std::pair<std::int64_t, Position>> missed;
  for (const auto& [signature, sighting] : sightings_) {
    if (sighting.highest > sighting.recorded + precision()) missed.emplace_back(-sighting.highest, sighting.highest_at);
  }
  std::sort(missed.begin(), missed.end());
  std::set<Position> highest;
  for (auto next = missed.begin(); next != missed.end() && highest.size() < kMostLevelsToRetake; ++next)
    highest.insert(next->second);
  highest.insert(retakes_.begin(), retakes_.end());
  return highest;
}

}  // namespace oomless::record

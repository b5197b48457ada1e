// A set of candidates that are switched on, with what it costs and what it leaves above a budget.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "plan/search/host_room.h"
#include "plan/search/memory_model.h"

namespace oomless::plan {

// One candidate, across the processes and cards that it acts on.
struct Choice {
  const Candidate* candidate = nullptr;
  std::vector<std::pair<MemoryModel*, std::size_t>> effects;
  std::set<std::string> wanted_flags;
  bool banned = false;
};

// One fix on repeated blocks.
struct Family {
  std::vector<std::size_t> members;
  std::size_t count_on = 0;
};

// Beside time, as shares of the unplanned time.
struct Prices {
  static constexpr double kPerFix = 2e-5;
  double per_family = 8e-3;      // a shorter plan is better
  double per_host_gib = 1.5e-3;  // and of two that are about as quick, the one that needs less host memory
  double of_arithmetic = 0;      // of as much again as the unplanned run's
};

// The names of repeated blocks differ only in their digits.
std::string without_digits(std::string_view name);

class Selection {
 public:
  using State = std::vector<bool>;  // by choice

  // `step` is the unplanned work of all the models.
  Selection(std::vector<MemoryModel*> models, std::vector<Choice> choices, Work step);

  void set(std::size_t choice, bool on);
  void set(const std::vector<std::size_t>& choices, bool on);
  // Switches off its rivals, and returns them.
  std::vector<std::size_t> take(std::size_t choice);
  // Switches it off for good.
  void ban(std::size_t choice);
  void restore(const State& state);
  void clear() { restore(State(on_.size())); }

  [[nodiscard]] const State& state() const { return on_; }
  [[nodiscard]] const std::vector<Choice>& choices() const { return choices_; }
  [[nodiscard]] const std::vector<Family>& families() const { return families_; }
  [[nodiscard]] const Candidate& example_of(std::size_t family) const;
  [[nodiscard]] std::vector<std::size_t> chosen() const;
  [[nodiscard]] std::vector<std::size_t> chosen_of(std::size_t family) const;
  // Whether taking it could gain anything.
  [[nodiscard]] bool is_open(std::size_t choice) const;

  [[nodiscard]] double cost(const Prices& prices) const;
  [[nodiscard]] double excess(Bytes budget) const;
  [[nodiscard]] Bytes excess_on_host(const HostRoom& room) const;
  [[nodiscard]] Bytes peak() const;
  [[nodiscard]] Bytes host_bytes() const;
  [[nodiscard]] Work added() const;
  // What is added, as shares of the unplanned run's.
  [[nodiscard]] double time() const { return added().seconds / step_.seconds; }
  [[nodiscard]] double arithmetic() const;
  // The most that the peak of any phase would rise without them.
  Bytes saving(const std::vector<std::size_t>& choices);
  // The blocks and operators that the memory models have gone through.
  [[nodiscard]] std::size_t effort() const;

 private:
  std::vector<MemoryModel*> models_;
  std::vector<Choice> choices_;
  std::vector<Family> families_;
  std::vector<std::size_t> family_of_;                // by choice
  std::vector<std::vector<std::size_t>> keys_;        // by choice
  std::vector<std::optional<std::size_t>> claimant_;  // by key
  State on_;
  Work step_;
  std::size_t count_on_ = 0, families_on_ = 0, rounding_on_ = 0;
};

}  // namespace oomless::plan

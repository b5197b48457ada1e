// Takes the choices that remove the most excess for their cost, and drops those that have become unnecessary.
#pragma once

#include <limits>

#include "plan/search/selection.h"

namespace oomless::plan {

struct Limits {
  Bytes allocated = 0;
  std::optional<HostRoom> host;
};

using Families = std::vector<bool>;

// Judging a few members of a family stands for judging all, and taking them in order keeps a plan short.
class Greedy {
 public:
  struct Priced {
    std::size_t family = 0;
    double price = 0, price_per_byte = 0, arithmetic = 0;
  };

  explicit Greedy(Selection selection);

  // Whether no excess is left. It does not judge families that have so far been too dear to end below `ceiling`.
  bool descend(const Families& excluded, double ceiling = std::numeric_limits<double>::infinity());
  void prune();
  // Those that cost most for what they save come first.
  std::vector<Priced> chosen_families();
  // The one that has removed the most excess since the last call.
  std::size_t take_most_useful_family();

  [[nodiscard]] double cost() const { return selection.cost(prices); }
  [[nodiscard]] bool is_within_host() const { return !limits.host || selection.excess_on_host(*limits.host) <= 0; }

  Selection selection;
  Limits limits;
  Prices prices;

 private:
  double merit(std::size_t choice, std::size_t family);
  double family_merit(std::size_t family);
  void take_family(std::size_t family, double least_merit);
  bool try_without(const std::vector<std::size_t>& choices);

  double excess_ = 0;
  std::vector<double> gains_, least_prices_;  // by family
  Families is_essential_;  // found to save more than the budget, since the last descent without a ceiling
};

}  // namespace oomless::plan

// Chooses the cheapest set of candidates that keeps every process within a budget. Greed is misled in several ways, and
// each has a retry here.
#pragma once

#include "plan/search/greedy.h"

namespace oomless::plan {

class Search {
 public:
  explicit Search(Selection selection) : greedy_(std::move(selection)) {}

  // Continues from the present set. If the budget is out of reach, ends with a set that comes as near as any found.
  void solve(const Limits& limits);
  // Mends a solution for a slightly lower budget, if that is possible.
  bool tighten(Bytes allocated);

  // Drops the families that save next to nothing. A solution may need them for its last bytes, and a reader does not.
  void drop_trifles();

  Selection& selection() { return greedy_.selection; }

 private:
  template <typename Predicate>
  Families families_where(Predicate holds);
  // Keeps the result if it costs less than the present set and `allowance`.
  void retry_without(const Families& excluded, double allowance = 0);
  void minimise_cost(const Limits& limits);
  void improve();
  void overshoot();
  // Keeps the cheapest set. `drop_one` switches a family off, and returns it to be left out of all later rounds.
  template <typename DropOne>
  void exclude_in_turn(int most, DropOne drop_one);
  void leave_the_dearest();
  void start_over(const Selection::State& start);
  void drop_slight_recomputation();
  void spare_the_host(const Limits& limits);
  void price_arithmetic(const Limits& limits);
  void trade_arithmetic();
  bool waits_for_the_link();

  Greedy greedy_;
  bool is_priced_ = false;  // the present set was found with a price on arithmetic
};

}  // namespace oomless::plan

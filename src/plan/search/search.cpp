#include "plan/search/search.h"

#include <algorithm>
#include <map>
#include <utility>

namespace oomless::plan {
namespace {

constexpr double kPriceOfFillingAScarceHost = 5;
// In blocks and operators that the memory models go through: a few seconds.
constexpr std::size_t kMostEffortToImprove = 40'000'000;
// Arithmetic is a share of the unplanned run's. docs/results.md has the error of estimated slowdowns.
constexpr double kPriceOfArithmetic = 0.3;
constexpr double kArithmeticWorthSparing = 0.1, kDoubtPerArithmetic = 2, kErrorOfEstimates = 0.04;
constexpr double kSlightArithmetic = 0.01, kNoArithmetic = 1e-4;
constexpr Bytes kPeakPerTrifle = 1000;
// Shares of the time.
constexpr double kMostWaiting = 0.4, kMostTimeTraded = 0.025, kSlightTime = 0.01;

// The cheapest of the sets that a series of retries goes through.
class Best {
 public:
  explicit Best(Greedy& greedy) : greedy_(greedy), state_(greedy.selection.state()), cost_(greedy.cost()) {}

  void consider() {
    if (greedy_.cost() < cost_) std::tie(state_, cost_) = std::pair(greedy_.selection.state(), greedy_.cost());
  }
  void restore() { greedy_.selection.restore(state_); }

 private:
  Greedy& greedy_;
  Selection::State state_;
  double cost_;
};

// Greed goes by other prices for a while.
template <typename Action>
void at_prices(Greedy& greedy, const Prices& prices, const Action& action) {
  const Prices before = std::exchange(greedy.prices, prices);
  action();
  greedy.prices = before;
}

}  // namespace

template <typename Predicate>
Families Search::families_where(Predicate holds) {
  Families families(selection().families().size());
  for (std::size_t family = 0; family < families.size(); ++family) families[family] = holds(family);
  return families;
}

void Search::retry_without(const Families& excluded, double allowance) {
  const Selection::State before = selection().state();
  const double ceiling = greedy_.cost() + allowance;
  for (std::size_t family = 0; family < excluded.size(); ++family) {
    if (excluded[family]) selection().set(selection().families()[family].members, false);
  }
  if (greedy_.descend(excluded, ceiling)) {
    greedy_.prune();
    if (greedy_.cost() < ceiling) return;
  }
  selection().restore(before);
}

// One kind of fix, or one family, looked cheap at the time.
void Search::improve() {
  constexpr double kWorthRetrying = 0.01;
  const std::size_t last_effort = selection().effort() + kMostEffortToImprove;
  const auto id_of = [&](std::size_t family) -> const std::string& { return selection().example_of(family).fix.id; };
  std::map<std::string, double> by_id;
  for (const Greedy::Priced& priced : greedy_.chosen_families()) by_id[id_of(priced.family)] += priced.price;
  for (const auto& kind : by_id) {
    if (kind.second > kWorthRetrying && selection().effort() < last_effort)
      retry_without(families_where([&](std::size_t family) { return id_of(family) == kind.first; }));
  }
  for (const Greedy::Priced& priced : greedy_.chosen_families()) {
    if (selection().families()[priced.family].count_on > 0 && selection().effort() < last_effort)
      retry_without(families_where([&](std::size_t family) { return family == priced.family; }));
  }
}

// What would be taken for a lower budget may make a dearer choice unnecessary.
void Search::overshoot() {
  const Bytes budget = greedy_.limits.allocated;
  Best best(greedy_);
  for (const Bytes share : {4, 10, 25}) {
    greedy_.limits.allocated = budget - budget / share;
    greedy_.descend(Families(selection().families().size()));
    greedy_.limits.allocated = budget;
    if (selection().peak() <= budget) {
      greedy_.prune();
      best.consider();
    }
    best.restore();
  }
}

template <typename DropOne>
void Search::exclude_in_turn(int most, DropOne drop_one) {
  const std::size_t last_effort = selection().effort() + kMostEffortToImprove;
  Best best(greedy_);
  Families excluded(selection().families().size());
  for (int round = 0; round < most && !selection().chosen().empty() && selection().effort() < last_effort; ++round) {
    excluded[drop_one()] = true;
    if (!greedy_.descend(excluded)) break;
    greedy_.prune();
    best.consider();
  }
  best.restore();
}

// Families that are much alike take each other's place, so the better one shows only once they are all gone.
void Search::leave_the_dearest() {
  constexpr int kMostLeft = 12;
  exclude_in_turn(kMostLeft, [&] {
    const std::size_t dearest = std::ranges::max(greedy_.chosen_families(), {}, &Greedy::Priced::price).family;
    selection().set(selection().chosen_of(dearest), false);
    return dearest;
  });
}

// The family that greed takes first can hide a slightly larger one around it, whose gain it has already had.
void Search::start_over(const Selection::State& start) {
  constexpr int kMostStarts = 3;
  exclude_in_turn(kMostStarts, [&] {
    selection().restore(start);
    return greedy_.take_most_useful_family();
  });
}

void Search::minimise_cost(const Limits& limits) {
  greedy_.limits = limits;
  if (!greedy_.is_within_host()) selection().clear();
  // This one frees nothing by itself, but lets recomputation and offloading free more.
  const std::vector<Choice>& choices = selection().choices();
  Selection::State start(choices.size());
  for (std::size_t choice = 0; choice < choices.size(); ++choice) {
    start[choice] = choices[choice].candidate->effect.ends_autocast_cache && !choices[choice].banned;
    if (start[choice]) selection().set(choice, true);
  }
  const Families none(selection().families().size());
  Bytes& aim = greedy_.limits.allocated;
  if (!greedy_.descend(none)) {
    // Most of the excess is out of reach. Aim at the highest peaks alone, in ever smaller steps.
    for (Bytes step = (selection().peak() - limits.allocated) / 2; step > limits.allocated / 100; step /= 4) {
      const Selection::State before = selection().state();
      const Bytes peak_before = selection().peak();
      aim = std::max(peak_before - step, limits.allocated);
      greedy_.descend(none);
      if (selection().peak() >= peak_before) selection().restore(before);
    }
    aim = std::max(selection().peak(), limits.allocated);
  }
  greedy_.prune();
  if (aim != limits.allocated) return;
  start_over(start);
  leave_the_dearest();
  overshoot();
  improve();
}

// Recomputing has a cost on the host that the estimates leave out, so a little of it must win by more than a little.
void Search::drop_slight_recomputation() {
  const auto recomputes = [&](std::size_t family) { return !selection().example_of(family).effect.recomputed.empty(); };
  if (std::ranges::any_of(greedy_.chosen_families(), recomputes, &Greedy::Priced::family))
    retry_without(families_where(recomputes), kSlightArithmetic * (1 + greedy_.cost()));
}

// Greed can fill the host with activations that could be recomputed, and leave no room for weights that must go there.
void Search::spare_the_host(const Limits& limits) {
  if (!limits.host || selection().host_bytes() <= limits.host->in_steps / 2) return;
  const Selection::State first = selection().state();
  const Bytes first_peak = selection().peak();
  selection().clear();
  Prices scarce;
  scarce.per_host_gib +=
      kPriceOfFillingAScarceHost * kGiB / static_cast<double>(std::max<Bytes>(limits.host->in_steps, 1));
  at_prices(greedy_, scarce, [&] { minimise_cost(limits); });
  if (selection().peak() >= first_peak) return selection().restore(first);
  if (selection().peak() <= limits.allocated) improve();
}

// Greed ends elsewhere when arithmetic has a price of its own, at times with a quicker plan. Arithmetic is counted and
// time only estimated, so a plan with less of it also wins where the estimates cannot tell the two apart.
void Search::price_arithmetic(const Limits& limits) {
  const Selection::State first = selection().state();
  const double first_cost = greedy_.cost(), first_time = selection().time(),
               first_arithmetic = selection().arithmetic();
  const double most_time = first_time + (waits_for_the_link() ? kSlightTime : kErrorOfEstimates) * (1 + first_cost);
  selection().clear();
  at_prices(greedy_, {.of_arithmetic = kPriceOfArithmetic}, [&] { minimise_cost(limits); });
  greedy_.limits = limits;
  const double spared = first_arithmetic - selection().arithmetic();
  const double doubt = std::clamp(kDoubtPerArithmetic * spared, 0.0, kErrorOfEstimates * (1 + first_cost));
  is_priced_ =
      selection().peak() <= limits.allocated && greedy_.cost() < first_cost + doubt && selection().time() <= most_time;
  if (!is_priced_) selection().restore(first);
}

// Tries to do without each family that recomputes much, for at most a little time in all.
void Search::trade_arithmetic() {
  if (selection().arithmetic() <= kSlightArithmetic || waits_for_the_link()) return;
  const double most_time = selection().time() + kMostTimeTraded * (1 + selection().time());
  const std::size_t last_effort = selection().effort() + kMostEffortToImprove / 2;
  std::vector<Greedy::Priced> families = greedy_.chosen_families();
  std::ranges::stable_sort(families, std::greater(), &Greedy::Priced::arithmetic);
  for (const Greedy::Priced& priced : families) {
    if (priced.arithmetic < kSlightArithmetic / 4 || selection().effort() >= last_effort) break;
    const Selection::State before = selection().state();
    const double time = selection().time(), arithmetic = selection().arithmetic();
    const Families this_one = families_where([&](std::size_t family) { return family == priced.family; });
    at_prices(greedy_, {.of_arithmetic = kDoubtPerArithmetic}, [&] { retry_without(this_one, kErrorOfEstimates); });
    const double spared = arithmetic - selection().arithmetic();
    if (spared <= 0 || selection().time() > std::min(most_time, time + kDoubtPerArithmetic * spared))
      selection().restore(before);
  }
}

// Where a plan mostly waits for the link, less arithmetic would only mean more waiting.
bool Search::waits_for_the_link() { return selection().time() - selection().arithmetic() > kMostWaiting; }

void Search::solve(const Limits& limits) {
  is_priced_ = false;
  minimise_cost(limits);
  if (selection().peak() > limits.allocated) return spare_the_host(limits);
  if (selection().arithmetic() >= kArithmeticWorthSparing) price_arithmetic(limits);
  trade_arithmetic();
  if (selection().arithmetic() >= kNoArithmetic && selection().arithmetic() <= kSlightArithmetic)
    drop_slight_recomputation();
}

void Search::drop_trifles() {
  const Bytes peak = selection().peak(), trifle = peak / kPeakPerTrifle;
  for (const Greedy::Priced& priced : greedy_.chosen_families()) {
    const std::vector<std::size_t> members = selection().chosen_of(priced.family);
    if (priced.price < 0 || selection().saving(members) > trifle) continue;
    selection().set(members, false);
    if (selection().peak() > peak + trifle || !greedy_.is_within_host()) selection().set(members, true);
  }
}

bool Search::tighten(Bytes allocated) {
  greedy_.limits.allocated = allocated;
  bool reaches = false;
  at_prices(greedy_, {.of_arithmetic = is_priced_ ? kPriceOfArithmetic : 0}, [&] {
    reaches = greedy_.descend(Families(selection().families().size()));
    if (!reaches) return;
    greedy_.prune();
    overshoot();
    improve();
  });
  if (reaches) trade_arithmetic();
  return reaches;
}

}  // namespace oomless::plan

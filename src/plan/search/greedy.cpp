#include "plan/search/greedy.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <utility>

namespace oomless::plan {
namespace {

// A gain in bytes below this is noise.
constexpr double kLeastGain = 4096;
// A stale merit is trusted if the fresh one is this near the best stale one.
constexpr double kNearEnough = 0.9;
// A member of a family follows the best one if it has this share of its merit.
constexpr double kAlike = 0.6;
// How many times what is left below a ceiling a family may have cost, as pruning gives some of that back.
constexpr double kDearestWorthJudging = 2;
constexpr std::size_t kMembersJudged = 3;
constexpr int kMostDescents = 12;

}  // namespace

Greedy::Greedy(Selection selection)
    : selection(std::move(selection)),
      gains_(this->selection.families().size()),
      least_prices_(gains_.size()),
      is_essential_(gains_.size()) {}

// Excess removed for each unit of cost. A family's price is shared among its members.
double Greedy::merit(std::size_t choice, std::size_t family) {
  const Family& kin = selection.families()[family];
  const double share = 1 / static_cast<double>(kin.members.size());
  const double cost_before = cost() + (kin.count_on == 0 ? prices.per_family * (1 - share) : 0);
  const std::vector<std::size_t> rivals = selection.take(choice);
  const double gain = excess_ - selection.excess(limits.allocated);
  const double price = std::max(cost() - cost_before, Prices::kPerFix);
  const bool allowed = is_within_host();
  selection.set(choice, false);
  selection.set(rivals, true);
  least_prices_[family] = std::min(least_prices_[family], price);
  return allowed && gain >= std::min(kLeastGain, excess_) ? gain / price : 0;
}

double Greedy::family_merit(std::size_t family) {
  std::vector<std::size_t> open = selection.families()[family].members;
  std::erase_if(open, [&](std::size_t choice) { return !selection.is_open(choice); });
  const std::size_t count = std::min(open.size(), kMembersJudged);
  least_prices_[family] = count == 0 ? 0 : std::numeric_limits<double>::infinity();
  double best = 0;
  for (std::size_t at = 0; at < count; ++at)
    best = std::max(best, merit(open[at * (open.size() - 1) / std::max<std::size_t>(count - 1, 1)], family));
  return best;
}

void Greedy::take_family(std::size_t family, double least_merit) {
  for (const std::size_t choice : selection.families()[family].members) {
    if (excess_ == 0) return;
    if (!selection.is_open(choice) || merit(choice, family) < least_merit) continue;
    selection.take(choice);
    const double before = std::exchange(excess_, selection.excess(limits.allocated));
    gains_[family] += before - excess_;
  }
}

// Lazy: one choice seldom raises another's merit, so only the best few are judged again. Where it does, the next round
// finds out.
bool Greedy::descend(const Families& excluded, double ceiling) {
  excess_ = selection.excess(limits.allocated);
  if (std::isinf(ceiling)) is_essential_.assign(is_essential_.size(), false);
  const double dearest = kDearestWorthJudging * (ceiling - cost());
  for (int round = 0; round < kMostDescents && excess_ > 0; ++round) {
    std::priority_queue<std::pair<double, std::size_t>> queue;
    for (std::size_t family = 0; family < excluded.size(); ++family) {
      if (excluded[family] || least_prices_[family] > dearest) continue;
      if (const double value = family_merit(family); value > 0) queue.emplace(value, family);
    }
    if (queue.empty()) break;
    while (!queue.empty() && excess_ > 0) {
      const std::size_t family = queue.top().second;
      queue.pop();
      const double value = family_merit(family);
      if (value <= 0) continue;
      const bool is_best = queue.empty() || value >= kNearEnough * queue.top().first;
      if (is_best) take_family(family, kAlike * value);
      queue.emplace(is_best ? kAlike * value : value, family);
    }
  }
  return excess_ == 0;
}

std::vector<Greedy::Priced> Greedy::chosen_families() {
  std::vector<Priced> priced;
  for (std::size_t family = 0; family < selection.families().size(); ++family) {
    if (selection.families()[family].count_on == 0) continue;
    const std::vector<std::size_t> members = selection.chosen_of(family);
    const double with = cost(), arithmetic = selection.arithmetic();
    const auto saves = static_cast<double>(std::max<Bytes>(selection.saving(members), 1));
    selection.set(members, false);
    priced.push_back({family, with - cost(), (with - cost()) / saves, arithmetic - selection.arithmetic()});
    selection.set(members, true);
  }
  std::ranges::stable_sort(priced, std::greater(), &Priced::price_per_byte);
  return priced;
}

std::size_t Greedy::take_most_useful_family() {
  const auto family = static_cast<std::size_t>(std::ranges::max_element(gains_) - gains_.begin());
  std::ranges::fill(gains_, 0);
  return family;
}

bool Greedy::try_without(const std::vector<std::size_t>& choices) {
  const double with = cost();
  selection.set(choices, false);
  if (selection.excess(limits.allocated) == 0 && cost() <= with && is_within_host()) return true;
  selection.set(choices, true);
  return false;
}

// A family loses members from its ends, so that the rest still form a range. Those that cost most go first.
void Greedy::prune() {
  struct End {
    std::size_t family = 0;
    bool is_back = false;
    double price = 0;
  };
  std::vector<End> spare;
  const double with = cost();
  for (std::size_t family = 0; family < is_essential_.size(); ++family) {
    if (selection.families()[family].count_on == 0 || is_essential_[family]) continue;
    const std::vector<std::size_t> members = selection.chosen_of(family);
    for (const bool is_back : {true, false}) {
      if (!is_back && members.size() == 1) break;
      const std::size_t member = is_back ? members.back() : members.front();
      selection.set(member, false);
      const double excess = selection.excess(limits.allocated);
      if (excess == 0) spare.push_back({family, is_back, with - cost()});
      is_essential_[family] = members.size() == 1 && excess > static_cast<double>(limits.allocated);
      selection.set(member, true);
    }
  }
  std::ranges::stable_sort(spare, std::greater(), &End::price);
  for (const End& end : spare) {
    std::vector<std::size_t> members = selection.chosen_of(end.family);
    if (members.empty() || try_without(members)) continue;
    if (!end.is_back) std::ranges::reverse(members);
    while (members.size() > 1 && try_without({members.back()})) members.pop_back();
  }
}

}  // namespace oomless::plan

#include "plan/search/selection.h"

#include <algorithm>
#include <cctype>
#include <map>

namespace oomless::plan {
namespace {

// An exact plan is better than a short one.
constexpr double kPriceOfRounding = 0.05, kPricePerRoundingFix = 2e-3;

}  // namespace

std::string without_digits(std::string_view name) {
  std::string result(name);
  std::erase_if(result, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return result;
}

Selection::Selection(std::vector<MemoryModel*> models, std::vector<Choice> choices, Work step)
    : models_(std::move(models)), choices_(std::move(choices)), on_(choices_.size()), step_(step) {
  std::map<std::string, std::size_t> numbers, family_numbers;
  for (const Choice& choice : choices_) {
    const Candidate& candidate = *choice.candidate;
    std::vector<std::size_t>& keys = keys_.emplace_back();
    const auto claim = [&](const std::string& key) {
      keys.push_back(numbers.emplace(key, numbers.size()).first->second);
    };
    if (!candidate.alternatives.empty()) claim(candidate.alternatives);
    std::ranges::for_each(candidate.claims, claim);
    Plan likeness{.fixes = candidate.companions};
    likeness.fixes.emplace_back(candidate.fix).target = without_digits(candidate.fix.target);
    family_of_.push_back(family_numbers.emplace(plan_text(likeness), family_numbers.size()).first->second);
    families_.resize(family_numbers.size());
    families_[family_of_.back()].members.push_back(family_of_.size() - 1);
  }
  claimant_.resize(numbers.size());
}

void Selection::set(std::size_t choice, bool on) {
  if (on_[choice] == on) return;
  on_[choice] = on;
  const std::size_t change = on ? 1 : -1;
  count_on_ += change;
  std::size_t& in_family = families_[family_of_[choice]].count_on;
  in_family += change;
  if (in_family == (on ? 1 : 0)) families_on_ += change;
  if (choices_[choice].candidate->fix.kind() == FixClass::rounding) rounding_on_ += change;
  for (const std::size_t key : keys_[choice]) claimant_[key] = on ? std::optional(choice) : std::nullopt;
  for (const auto& [model, effect] : choices_[choice].effects) model->set(effect, on);
}

void Selection::set(const std::vector<std::size_t>& choices, bool on) {
  for (const std::size_t choice : choices) set(choice, on);
}

std::vector<std::size_t> Selection::take(std::size_t choice) {
  std::vector<std::size_t> rivals;
  for (const std::size_t key : keys_[choice]) {
    if (const std::optional<std::size_t> rival = claimant_[key]) {
      rivals.push_back(*rival);
      set(*rival, false);
    }
  }
  set(choice, true);
  return rivals;
}

void Selection::ban(std::size_t choice) {
  set(choice, false);
  choices_[choice].banned = true;
}

void Selection::restore(const State& state) {
  for (const bool on : {false, true}) {
    for (std::size_t choice = 0; choice < state.size(); ++choice) {
      if (state[choice] == on) set(choice, on);
    }
  }
}

const Candidate& Selection::example_of(std::size_t family) const {
  return *choices_[families_[family].members[0]].candidate;
}

std::vector<std::size_t> Selection::chosen() const {
  std::vector<std::size_t> result;
  for (std::size_t choice = 0; choice < on_.size(); ++choice) {
    if (on_[choice]) result.push_back(choice);
  }
  return result;
}

std::vector<std::size_t> Selection::chosen_of(std::size_t family) const {
  std::vector<std::size_t> chosen = families_[family].members;
  std::erase_if(chosen, [&](std::size_t choice) { return !on_[choice]; });
  return chosen;
}

// Nothing is gained by displacing a sibling, or the same fix on a larger target.
bool Selection::is_open(std::size_t choice) const {
  const auto is_blocked = [&](std::size_t key) {
    const std::optional<std::size_t> rival = claimant_[key];
    if (!rival) return false;
    const bool same_fix = choices_[*rival].candidate->fix.id == choices_[choice].candidate->fix.id;
    return family_of_[*rival] == family_of_[choice] || (same_fix && keys_[*rival].size() > keys_[choice].size());
  };
  return !on_[choice] && !choices_[choice].banned && std::ranges::none_of(keys_[choice], is_blocked);
}

double Selection::cost(const Prices& prices) const {
  const double rounding = rounding_on_ == 0 ? 0 : kPriceOfRounding;
  return time() + prices.of_arithmetic * arithmetic() + Prices::kPerFix * static_cast<double>(count_on_) +
         prices.per_family * static_cast<double>(families_on_) + rounding +
         kPricePerRoundingFix * static_cast<double>(rounding_on_) +
         prices.per_host_gib * static_cast<double>(host_bytes()) / kGiB;
}

double Selection::excess(Bytes budget) const {
  double total = 0;
  for (MemoryModel* model : models_) total += model->profile().excess(budget);
  return total;
}

Bytes Selection::excess_on_host(const HostRoom& room) const {
  Bytes most = host_bytes() - room.in_steps;
  for (const MemoryModel* model : models_) most = std::max(most, model->host_bytes_in_saves() - room.in_saves);
  return most;
}

Bytes Selection::peak() const {
  Bytes highest = 0;
  for (MemoryModel* model : models_) highest = std::max(highest, std::ranges::max(model->profile().stretch_peaks()));
  return highest;
}

Bytes Selection::host_bytes() const {
  Bytes most = 0;
  for (const MemoryModel* model : models_) most = std::max(most, model->host_bytes());
  return most;
}

Work Selection::added() const {
  Work total;
  for (const MemoryModel* model : models_) {
    total = {total.flops + model->added().flops, total.seconds + model->added().seconds};
  }
  return total;
}

double Selection::arithmetic() const { return added().flops / std::max(step_.flops, 1.0); }

Bytes Selection::saving(const std::vector<std::size_t>& choices) {
  const auto peaks = [&] {
    std::vector<Bytes> all;
    for (MemoryModel* model : models_) std::ranges::copy(model->profile().stretch_peaks(), std::back_inserter(all));
    return all;
  };
  const std::vector<Bytes> with = peaks();
  set(choices, false);
  const std::vector<Bytes> without = peaks();
  set(choices, true);
  Bytes most = 0;
  for (std::size_t stretch = 0; stretch < with.size(); ++stretch)
    most = std::max(most, without[stretch] - with[stretch]);
  return most;
}

std::size_t Selection::effort() const {
  std::size_t total = 0;
  for (const MemoryModel* model : models_) total += model->effort();
  return total;
}

}  // namespace oomless::plan

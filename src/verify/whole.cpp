#include "verify/whole.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "plan/contract.h"

namespace oomless::verify {
namespace {

void require_numbers(const Captures& reference) {
  const Comparison own = compare(reference, reference, {});
  if (own.steps.empty() && own.outputs == 0) {
    throw UserError("There is nothing to compare: the command took no optimizer step and called no module.");
  }
  if (!own.steps.empty() && own.usable_steps == 0) {
    throw UserError(
        fmt::format("There is nothing to compare: in all {}, the gradients were missing, zero or not finite.",
                    format_plural(std::ssize(own.steps), "step")));
  }
}

std::string listed(const std::set<std::string>& names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 6);
  const std::string more = shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "";
  return fmt::format("{}{}.", fmt::join(names.begin(), std::next(names.begin(), static_cast<int>(shown)), ", "), more);
}

// Makes the runs that measure noise and repeatability only when a difference calls for them.
class Judge {
 public:
  Judge(Runs& runs, Rules rules, Verification& result)
      : runs_(runs), reference_(runs.unchanged()), rules_(std::move(rules)), result_(result) {
    require_numbers(reference_);
  }

  Comparison judge(const Captures& changed) {
    Comparison comparison = compare_with_noise(changed);
    if (!comparison.equal() && !result_.by_itself) {
      repeat();
      comparison = compare_with_noise(changed);
    }
    comparison.bitwise = comparison.bitwise && comparison.equal();
    return comparison;
  }

 private:
  Comparison compare_with_noise(const Captures& changed) {
    Comparison comparison = compare(reference_, changed, rules_);
    const bool in_doubt = comparison.differences.size() == comparison.final_differences.size();
    if (in_doubt && comparison.needs_noise && !rules_.noises) {
      rules_.noises = measure_noise(reference_, runs_.jittered(comparison.jitter));
      comparison = compare(reference_, changed, rules_);
      // A run of one or two steps gives too few samples. Another size of jitter rounds differently.
      const int steps = std::max(1, static_cast<int>(comparison.steps.size()));
      for (int runs = 1; runs * steps < Noise::kSamples && !comparison.equal(); ++runs) {
        rules_.noises = measure_noise(reference_, runs_.jittered(comparison.jitter * (1 + runs / 8.0)), *rules_.noises);
        comparison = compare(reference_, changed, rules_);
      }
    }
    leave_out_unstable(comparison);
    return comparison;
  }

  void repeat() {
    Comparison& by_itself = result_.by_itself.emplace(compare(reference_, runs_.unchanged(), {.same_script = true}));
    for (const Difference& difference : by_itself.final_differences) unstable_.insert(difference.name);
    leave_out_unstable(by_itself);
    if (!by_itself.equal()) return;
    if (rules_.exact && !by_itself.bitwise) {
      rules_.exact = false;
      result_.remarks.emplace_back(
          "Two runs without the plan differ by rounding too, as some kernel is not deterministic. So bit-identical "
          "results could not be required.");
    }
    if (!unstable_.empty()) {
      result_.remarks.push_back("Not compared, as two unchanged runs differ in them too: " + listed(unstable_));
    }
  }

  void leave_out_unstable(Comparison& comparison) const {
    std::erase_if(comparison.differences, [&](const Difference& one) { return unstable_.contains(one.name); });
  }

  Runs& runs_;
  const Captures reference_;
  Rules rules_;
  Verification& result_;
  std::set<std::string> unstable_;  // a timer in a module or a date in a checkpoint says nothing about the training
};

void add_remarks(const Request& request, const Runs& runs, Verification& result) {
  const Comparison& comparison = result.comparison;
  if (!comparison.uncompared.empty()) {
    result.remarks.push_back("Not compared, as only one of the runs holds them: " + listed(comparison.uncompared));
  }
  if (!runs.remark().empty()) result.remarks.push_back(runs.remark());
  if (comparison.usable_steps < std::min<int>(request.steps, comparison.steps.size())) {
    result.remarks.push_back(
        fmt::format("Only {} gave gradients to compare.", format_plural(comparison.usable_steps, "step")));
  }
}

}  // namespace

Verification verify_whole(const Request& request, const plan::Plan& plan, Runs& runs) {
  Verification result{.device =
                          request.on_real_gpu ? "the real GPU" : "the CPU, as a virtual " + request.run.card.name};
  const bool has_plan = request.against.empty();
  Judge judge(runs, {.exact = has_plan && plan.exact(), .same_script = has_plan}, result);
  result.comparison = judge.judge(has_plan ? runs.planned(plan, "with the plan") : runs.patched());
  std::vector<plan::Event> shipped = runs.events_of_plan(), scaled_down;
  result.scaled_down = result.verdict() == Verdict::equal && needs_scaling_down(plan, shipped);
  if (result.scaled_down) {
    Comparison second = judge.judge(runs.planned(plan::scaled_down(plan), "with the plan scaled down"));
    scaled_down = runs.events_of_plan();
    if (!second.equal()) {
      result.remarks.emplace_back(
          "The plan as shipped gave the same numbers, but some fix had nothing to do in so small a run. These "
          "differences appeared with its thresholds lowered.");
    }
    second.bitwise = result.comparison.bitwise = second.bitwise && result.comparison.bitwise;
    if (!second.equal() || second.max_relative_error > result.comparison.max_relative_error) result.comparison = second;
  }
  result.exercises = exercises_of(plan, shipped, scaled_down);
  shipped.insert(shipped.end(), scaled_down.begin(), scaled_down.end());
  std::ranges::move(plan::remarks_on_giving_way(shipped), std::back_inserter(result.remarks));
  add_remarks(request, runs, result);
  return result;
}

}  // namespace oomless::verify

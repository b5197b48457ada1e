#include "plan/fitting.h"

#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <optional>
#include <set>
#include <utility>

#include "analysis/coverage.h"
#include "base/text.h"
#include "plan/registry.h"

namespace oomless::plan {
namespace {

constexpr int kMostTrialsWithAPlan = 2, kMostMeasuredTrials = 4, kMostTrials = 8;
constexpr double kSlowdownWorthAnotherTrial = 1.05, kStarvedShareWorthAnotherTrial = 0.03;
constexpr double kGainWorthAnotherTrial = 1.005;

// The check's own uncertainty, within 2% to 5% of the card.
Bytes margin_of(const analysis::Device& device) {
  return std::clamp(device.uncertainty, device.capacity / 50, device.capacity / 20);
}

// The script's own exception comes first, and a launcher's report after it. Without one, the exit status is first.
std::string_view error_line(std::string_view text) {
  const std::size_t error = text.find("Error: ");
  text = text.substr(0, text.find('\n', error == std::string_view::npos ? 0 : error));
  return text.substr(text.rfind('\n') + 1);
}

// Takes each fix that reported such an event out of the search, and says so.
bool rule_out(Planner& planner, const std::vector<Event>& events, Event::Kind kind, std::vector<std::string>& remarks) {
  std::set<std::pair<std::string_view, std::string_view>> said;
  for (const Event& event : events) {
    if (event.kind != kind) continue;
    planner.rule_out(event.fix, event.target == kEverywhere ? "" : event.target);
    if (said.emplace(event.fix, event.reason).second) {
      remarks.push_back(fmt::format("Left out {}: {}.", event.subject(), printable(event.reason)));
    }
  }
  return !said.empty();
}

// For a failure that no fix has owned up to: the fix in the traceback, or else one of those that reach deepest.
std::string rule_out_suspect(Planner& planner, const Plan& plan, std::string_view failure) {
  const auto suspicion = [&](const Fix& fix) {
    const std::size_t place = failure.rfind("fixes/" + fix.id);
    return std::tuple(place == std::string_view::npos ? 0 : place, fix.kind(), fix.target != kEverywhere);
  };
  const std::string id = std::ranges::max(plan.fixes, {}, suspicion).id;
  planner.rule_out(id);
  return fmt::format("Left out {}, as the script failed under a plan with it: {}", id, error_line(failure));
}

// The trace says that a copy is a plan's, but not which fix's. Likeliest is one that copies in that phase.
std::string rule_out_racing(Planner& planner, const Plan& plan, const timeline::Race& race) {
  const auto suspicion = [&](const Fix& fix) {
    const std::vector<trace::Phase>& phases = registry().at(fix.id).copies_in;
    return std::tuple(std::ranges::count(phases, race.phase), !phases.empty(), fix.saves);
  };
  const std::string id = std::ranges::max(plan.fixes, {}, suspicion).id;
  planner.rule_out(id);
  return fmt::format("Left out {}, as a plan with it had a race: {}. That is a fault of oomless.", id, sentence(race));
}

const timeline::StepTime* step_of(const analysis::Result& result) {
  return result.timeline && result.timeline->step ? &*result.timeline->step : nullptr;
}

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

class Fitter {
 public:
  Fitter(const trace::Trace& trace, const analysis::Result& unplanned, const Means& means, Fitting& best)
      : trace_(trace), capacity_(unplanned.worst_device().capacity), best_(best), planner_(trace, unplanned, means) {}

  Proposal propose() {
    std::optional<Proposal> cheaper = std::exchange(cheaper_, std::nullopt);
    return std::exchange(wants_cheaper_, false) && cheaper ? std::move(*cheaper) : propose_with(correction_);
  }

  // In the run with the best plan.
  [[nodiscard]] const std::vector<std::string>& gave_way() const { return gave_way_; }

  [[nodiscard]] bool would_be_last(const Proposal& proposal, const analysis::Result& result) {
    if (!is_better(proposal, result) || (result.timeline && result.timeline->race_of_plan())) return false;
    if (!is_comfortable(result)) return !proposal.reaches || measured_ + 1 >= kMostMeasuredTrials;
    if (measured_ + 1 >= kMostTrialsWithAPlan) return true;
    return !is_starved(result) && !may_be_cheaper(proposal, result);
  }

  // What first steps have shown gives way to what a whole trial will.
  void start_over(const analysis::Result& unplanned) {
    best_.found = false;
    best_.planned = unplanned;
    measured_ = 1;
  }

  // Returns whether another trial is worth its time.
  bool learn(const Proposal& proposal, const Trial& trial) {
    if (!trial.result) {
      if (!rule_out(planner_, trial.events, Event::Kind::stopped, best_.remarks)) {
        best_.remarks.push_back(printable(rule_out_suspect(planner_, proposal.plan, trial.failure)));
      }
      return !best_.found;
    }
    if (rule_out_unsound(proposal.by_module, *trial.trace)) return true;
    if (const timeline::Race* race = trial.result->timeline ? trial.result->timeline->race_of_plan() : nullptr) {
      best_.remarks.push_back(rule_out_racing(planner_, proposal.plan, *race));
      return true;
    }
    const bool had_plan = best_.found;
    if (keep_if_better(proposal, *trial.result)) gave_way_ = remarks_on_giving_way(trial.events);
    // The estimate cannot be blamed for a fix that did not do its part.
    if (!is_comfortable(*trial.result) && rule_out(planner_, trial.events, Event::Kind::gave_way, best_.remarks)) {
      return true;
    }
    const Bytes required = trial.result->worst_device().required, error = required - proposal.required;
    if (++measured_ >= (best_.found && is_comfortable(best_.planned) ? kMostTrialsWithAPlan : kMostMeasuredTrials) ||
        trial.result->worst_device().growth)
      return false;
    if (const analysis::Host& host = trial.result->host; !best_.found && host.limit && host.peak > *host.limit) {
      planner_.limit_host(proposal.host_bytes - (host.peak - *host.limit) - *host.limit / 100);
      correction_ = std::max(error, correction_);
      return proposal.host_bytes > 0;
    }
    if (is_comfortable(best_.planned) && best_.found) {
      if (is_starved(best_.planned)) {
        correction_ =
            std::max<Bytes>(capacity_ - best_.margin - proposal.required, 0) + step_of(best_.planned)->largest_starved;
        return true;
      }
      correction_ = error;
      return wants_cheaper_ = !had_plan && measured_ == 1 && may_be_cheaper(proposal, *trial.result);
    }
    correction_ = std::max(error, correction_ + best_.margin / 2);
    return proposal.reaches && required > capacity_ - best_.margin / 2;
  }

 private:
  Proposal propose_with(Bytes correction) {
    const double start = processor_seconds();
    Proposal proposal = planner_.propose(capacity_ - best_.margin - correction);
    best_.search_seconds += processor_seconds() - start;
    return proposal;
  }

  bool rule_out_unsound(const std::vector<Fix>& fixes, const trace::Trace& planned) {
    const auto busiest = [](const trace::Trace& trace) -> const trace::Process& {
      return *std::ranges::max_element(trace.processes, {}, [](const trace::Process& one) { return one.ops.size(); });
    };
    bool any = false;
    for (const Fix& fix : fixes) {
      const auto audit = registry().at(fix.id).audit;
      const std::optional<std::string> fault = audit ? audit(fix, busiest(trace_), busiest(planned)) : std::nullopt;
      if (!fault) continue;
      planner_.rule_out(fix.id, fix.target);
      best_.remarks.push_back(fmt::format("Left out {} on {}: {}.", fix.id, printable(fix.target), *fault));
      any = true;
    }
    return any;
  }

  [[nodiscard]] bool is_comfortable(const analysis::Result& result) const {
    return result.fits && result.worst_device().required <= capacity_ - best_.margin / 2;
  }

  // Workspaces are no part of the need, so a plan may leave them no room. One that saves more may be quicker.
  static bool is_starved(const analysis::Result& result) {
    const timeline::StepTime* step = step_of(result);
    return step && step->starved_seconds > kStarvedShareWorthAnotherTrial * step->seconds;
  }

  // The estimate was too high, and the room that is left would buy a quicker plan.
  bool may_be_cheaper(const Proposal& proposal, const analysis::Result& result) {
    const Bytes error = result.worst_device().required - proposal.required;
    if (-error <= capacity_ / 30 || proposal.slowdown <= kSlowdownWorthAnotherTrial) return false;
    if (!cheaper_) cheaper_ = propose_with(error);
    return cheaper_->slowdown * kGainWorthAnotherTrial < proposal.slowdown;
  }

  [[nodiscard]] bool is_better(const Proposal& proposal, const analysis::Result& result) const {
    const auto rank = [&](const Proposal& one, const analysis::Result& outcome) {
      const bool comfortable = is_comfortable(outcome);
      const double time = step_of(outcome) ? step_of(outcome)->seconds : one.slowdown;
      return std::tuple(!outcome.fits, !comfortable, comfortable ? time : 0, outcome.worst_device().required);
    };
    return rank(proposal, result) < rank(best_.proposal, best_.planned);
  }

  bool keep_if_better(const Proposal& proposal, const analysis::Result& result) {
    if (!is_better(proposal, result)) return false;
    best_.proposal = proposal;
    best_.proposal.plan.host_peak = result.host.peak;
    best_.proposal.plan.host_pinned = result.host.pinned;
    best_.planned = result;
    best_.found = result.fits;
    return true;
  }

  const trace::Trace& trace_;
  Bytes capacity_;
  Fitting& best_;
  Planner planner_;
  Bytes correction_ = 0;  // how much more the virtual run needed than the estimate
  int measured_ = 0;
  std::optional<Proposal> cheaper_;  // than the one on trial
  bool wants_cheaper_ = false;
  std::vector<std::string> gave_way_;
};

void search(const trace::Trace& trace, const analysis::Result& unplanned, const Means& means, const TryPlan& try_plan,
            Fitting& best) {
  const double start = processor_seconds();
  Fitter fitter(trace, unplanned, means, best);
  best.search_seconds = processor_seconds() - start;
  std::vector<std::vector<Fix>> tried{{}};
  const auto learn_from = [&](const Proposal& proposal, bool may_stop_early) {
    const WouldBeLast would_be_last = [&](const analysis::Result& so_far) {
      return fitter.would_be_last(proposal, so_far);
    };
    ++best.trials;
    const Trial trial = try_plan(proposal.plan, may_stop_early ? would_be_last : nullptr);
    return fitter.learn(proposal, trial);
  };
  const auto try_new_plans = [&](bool may_stop_early) {
    for (bool go_on = true; go_on && best.trials < kMostTrials;) {
      const Proposal proposal = fitter.propose();
      if (std::ranges::find(tried, proposal.plan.fixes) != tried.end()) break;
      tried.push_back(proposal.plan.fixes);
      go_on = learn_from(proposal, may_stop_early);
    }
  };
  try_new_plans(true);
  if (analysis::saw_only_first_steps(best.planned.coverage) &&
      (best.found || !analysis::saw_only_first_steps(unplanned.coverage))) {
    const Proposal proposal = best.proposal;
    fitter.start_over(unplanned);
    if (learn_from(proposal, false) && !best.found) try_new_plans(false);
  }
  if (best.found) std::ranges::copy(fitter.gave_way(), std::back_inserter(best.remarks));
}

}  // namespace

std::optional<double> simulated_slowdown(const analysis::Result& unplanned, const analysis::Result& planned) {
  const timeline::StepTime *before = step_of(unplanned), *after = step_of(planned);
  if (!before || !after || before->seconds <= 0 || after->seconds <= 0) return std::nullopt;
  return after->seconds / before->seconds;
}

Fitting fit(const trace::Trace& trace, const analysis::Result& unplanned, const Means& means, const TryPlan& try_plan) {
  const analysis::Device& device = unplanned.worst_device();
  Fitting best{.found = unplanned.fits, .planned = unplanned, .margin = margin_of(device)};
  best.proposal = {.plan = {shell_words(trace.command), trace.card.name}, .required = device.required};
  if (unplanned.fits) return best;
  const bool host_is_full = unplanned.host.limit && unplanned.host.peak > *unplanned.host.limit;
  if (!host_is_full && !device.growth) search(trace, unplanned, means, try_plan, best);
  if (!best.found) explain_failure(unplanned, means, best);
  return best;
}

}  // namespace oomless::plan

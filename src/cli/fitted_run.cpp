#include "cli/fitted_run.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>

#include "analysis/analyse.h"
#include "analysis/coverage.h"
#include "base/files.h"
#include "base/text.h"
#include "launch/scratch.h"
#include "plan/registry.h"
#include "report/check_report.h"
#include "report/fit_report.h"
#include "report/html.h"

namespace oomless::cli {
namespace {

// Leaves a search that has only the first steps to go by.
struct NeedsWholeCheck : std::exception {};

// Such a fix rests on the recorded calls alone, and checks nothing when it runs.
bool rests_on_recording(const plan::Fix& fix) { return plan::registry().at(fix.id).audit != nullptr; }

// Whether the run's need may come from something after its first steps.
bool needs_more_later(const analysis::Result& run, int first_steps) {
  const analysis::Device& device = run.worst_device();
  if (device.growth || (run.oom && run.oom->step > first_steps)) return true;
  const auto later = device.step_peaks.begin() + std::min<std::ptrdiff_t>(first_steps, std::ssize(device.step_peaks));
  if (later == device.step_peaks.begin()) return true;
  const Bytes bound = *std::max_element(device.step_peaks.begin(), later) + device.capacity / 100;
  return std::any_of(later, device.step_peaks.end(), [&](Bytes peak) { return peak > bound; });
}

}  // namespace

FittedRun fit_run(const launch::VirtualRun& run, CheckedRun unplanned, const plan::Means& means,
                  const std::vector<std::string>& remarks) {
  FittedRun fitted{.unplanned = std::move(unplanned)};
  const launch::VirtualRun shortened = as_far_as_news(run, fitted.unplanned);
  std::deque<std::pair<std::vector<plan::Fix>, CheckedRun>> trials;
  const analysis::Coverage& seen = fitted.unplanned.result.coverage;
  const bool from_first_steps = analysis::saw_only_first_steps(seen);
  const auto try_plan = [&](const plan::Plan& plan, const plan::WouldBeLast& would_be_last) -> plan::Trial {
    if (from_first_steps && (std::ranges::any_of(plan.fixes, rests_on_recording) ||
                             (!trials.empty() && needs_more_later(trials.back().second.result, seen.steps))))
      throw NeedsWholeCheck();
    const launch::Scratch folder;
    launch::VirtualRun planned = shortened;
    planned.plan = folder.path() / "plan.json";
    planned.trace_file.reset();
    planned.events_file = folder.path() / "events";
    planned.progress_label = fmt::format("Trying plan {}", trials.size() + 1);
    planned.refreshes = planned.last_step == 0;  // else the unplanned run has shown that the steps repeat
    if (would_be_last) {
      planned.is_worth_following = [&](const trace::Trace& trace) {
        const analysis::Result so_far = analysis::analyse(trace);
        const bool says_little = !from_first_steps && needs_more_later(fitted.unplanned.result, so_far.coverage.steps);
        return says_little || would_be_last(so_far);
      };
    }
    write_file(*planned.plan, plan::plan_text(plan));
    plan::Trial trial;
    try {
      CheckedRun& checked = trials.emplace_back(plan.fixes, check_run(planned, remarks)).second;
      inherit_coverage(checked, fitted.unplanned);
      // A run that the plan broke has not shown its whole need.
      const bool broke = !checked.late_error.empty() && fitted.unplanned.late_error.empty();
      if (broke && from_first_steps && checked.result.coverage.steps >= seen.steps) throw NeedsWholeCheck();
      trial = broke ? plan::Trial{.failure = checked.late_error} : plan::Trial{&checked.trace, &checked.result};
    } catch (const ScriptFailure& failure) {
      if (from_first_steps && failure.late_step > seen.steps) throw NeedsWholeCheck();  // it may be the script's own
      trial.failure = failure.what();
    }
    trial.events = plan::read_events(folder.path() / "events");
    return trial;
  };
  fitted.fitting = plan::fit(fitted.unplanned.trace, fitted.unplanned.result, means, try_plan);
  for (auto& [fixes, checked] : trials) {
    if (fixes == fitted.fitting.proposal.plan.fixes) fitted.planned = std::move(checked);
  }
  return fitted;
}

std::optional<FittedRun> fit_from_first_steps(const launch::VirtualRun& run, CheckedRun unplanned,
                                              const plan::Means& means, const std::vector<std::string>& remarks) {
  try {
    FittedRun fitted = fit_run(run, std::move(unplanned), means, remarks);
    const analysis::Result& planned = fitted.fitting.planned;
    if (!fitted.fitting.found || analysis::saw_only_first_steps(planned.coverage) ||
        planned.devices.size() != fitted.unplanned.result.devices.size())
      return std::nullopt;
    return fitted;
  } catch (const NeedsWholeCheck&) {
    return std::nullopt;
  }
}

void report_fit(const FittedRun& fitted, const std::string& plan_file, const OutputOptions& output,
                std::optional<bool> from_cache) {
  const plan::Fitting& fitting = fitted.fitting;
  const CheckedRun &before = fitted.unplanned, &after = fitted.planned ? *fitted.planned : before;
  const auto text = [&](const report::Style& style) {
    return report::fit_text(before.trace, before.result, fitting, shell_words({plan_file}), style);
  };
  const auto json = [&] {
    nlohmann::ordered_json report = report::check_json(after.trace, after.result);
    report::add_fit_json(report, before.result, fitting);
    if (from_cache) report["cached"] = *from_cache;
    return report::json_text(report);
  };
  const auto html = [&] {
    if (!fitted.planned) return report::text_html("oomless fit", text({}));
    return report::comparison_html(text({}), {"Without the plan", before.trace, before.result},
                                   {"With the plan", after.trace, after.result});
  };
  output.write(text(report::Style::for_stdout()), json, html);
}

}  // namespace oomless::cli

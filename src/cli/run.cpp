#include <fmt/format.h>
#include <malloc.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/local_planner.h"
#include "launch/real_run.h"
#include "launch/scratch.h"
#include "report/check_report.h"
#include "report/fit_report.h"
#include "report/html.h"
#include "report/run_report.h"
#include "trace/format.h"

namespace oomless::cli::run_command {
namespace {

namespace fs = std::filesystem;

struct Options {
  RunOptions run;
  OutputOptions output;
  std::string plan;
  PlanOptions means;
  bool dry_run = false, replan = false;
};

// `folder` serves where the cache cannot be written.
fs::path file_for(const plan::Plan& plan, const launch::Scratch& folder) {
  try {
    return local::Cache::plan_file(plan);
  } catch (const UserError&) {
    write_file(folder.path() / "plan.json", plan::plan_text(plan));
    return folder.path() / "plan.json";
  }
}

void announce(const local::CachedPlan& chosen, const LocalPlanner& planner, bool from_cache) {
  for (const std::string& line : report::choice_lines(chosen, planner.card_text(), from_cache)) tell(line);
}

// The last step of a dry run whose plan was there already. `chosen` has what the search knew, if it is from the cache.
bool try_plan(const Options& options, const LocalPlanner& planner, const fs::path& file,
              const local::CachedPlan* chosen) {
  launch::VirtualRun run = planner.virtual_run();
  plan::Fitting fitting{.proposal = chosen ? chosen->proposal : plan::Proposal{plan::read_plan(file)}};
  if (!fitting.proposal.plan.fixes.empty()) run.plan = file;
  run.progress_label = "Running";
  std::vector<std::string> remarks = planner.remarks();
  if (run.plan) remarks.push_back(fmt::format("With the plan {}.", file.string()));
  const CheckedRun checked = check_run(run, remarks);
  fitting.found = true;
  fitting.planned = checked.result;
  fitting.margin = chosen ? chosen->margin : 0;
  analysis::Result unplanned{.devices = {{.required = chosen ? chosen->unplanned_required : 0}}};
  if (chosen && chosen->from_first_steps) unplanned.coverage.stop_reason = trace::format::kFirstStepsSufficed;
  const auto text = [&](const report::Style& style) {
    if (!chosen || !checked.result.fits) return report::check_text(checked.trace, checked.result, style);
    return report::fit_text(checked.trace, unplanned, fitting, shell_words({file}), style);
  };
  const auto json = [&] {
    nlohmann::ordered_json report = report::check_json(checked.trace, checked.result);
    report::add_fit_json(report, unplanned, fitting);
    report["cached"] = chosen != nullptr;
    // A plan file does not hold its search's estimates.
    for (const char* key : {"predicted_slowdown", "recomputed_flops_ratio", "host_bytes", "predicted_required"}) {
      if (!chosen) report["plan"][key] = nullptr;
    }
    if (!chosen) report["unplanned_required"] = report["margin"] = nullptr;
    return report::json_text(report);
  };
  options.output.write(text(report::Style::for_stdout()), json,
                       [&] { return report::check_html(checked.trace, checked.result); });
  return checked.result.fits;
}

int run_with_file(const Options& options, const fs::path& file) {
  const std::vector<std::string>& command = options.run.command;
  const bool has_fixes = !plan::read_plan(file).fixes.empty();
  if (options.replan) throw UserError(fmt::format("--replan does not replace {}. Remove that first.", file.string()));
  if (options.dry_run)
    return try_plan(options, LocalPlanner(options.run, options.means.resolve(), true), file, nullptr) ? kYes : kNo;
  launch::replace_with(command, has_fixes ? launch::with_injection(command, {{"OOMLESS_PLAN", fs::absolute(file)}})
                                          : launch::current_environment());
}

int train(const Options& options, LocalPlanner& planner, const local::CachedPlan& chosen,
          const launch::Scratch& folder) {
  launch::Environment variables{{"OOMLESS_MISSES", folder.path()}, {"OOMLESS_PLAN", ""}};
  if (chosen.nodes > 1) variables["OOMLESS_WAIT_FOR_NODES"] = "3600";
  if (!chosen.proposal.plan.fixes.empty()) {
    variables["OOMLESS_PLAN"] = file_for(chosen.proposal.plan, folder);
    tell(fmt::format("The plan is {}", variables["OOMLESS_PLAN"]));
  }
  ::malloc_trim(0);  // the traces were large, and this process stays
  const int status = launch::supervise(options.run.command, launch::with_injection(options.run.command, variables));
  planner.learn(chosen, folder.path(), status != 0);
  return launch::end_like(status);
}

int plan_and_run(const Options& options) {
  LocalPlanner planner(options.run, options.means.resolve(), options.dry_run);
  if (options.replan) planner.forget();
  const launch::Scratch folder;
  std::optional<local::CachedPlan> chosen = planner.cached_plan();
  if (chosen) {
    chosen->dependencies = {};
    announce(*chosen, planner, true);
    if (!options.dry_run) return train(options, planner, *chosen, folder);
    if (try_plan(options, planner, file_for(chosen->proposal.plan, folder), &*chosen)) return kYes;
    planner.forget_plan();
    tell("The cached plan did not fit this time, so the next start plans again.");
    return kNo;
  }
  {
    const FittedRun fitted = planner.plan();
    if (!fitted.fitting.found) {
      report_fit(fitted, "", options.output, false);
      tell("Nothing was started.");
      return kNo;
    }
    chosen = planner.keep(fitted);
    announce(*chosen, planner, false);
    // The search's own last step was the command with this plan, on the virtual GPU.
    if (options.dry_run) {
      report_fit(fitted, file_for(chosen->proposal.plan, folder), options.output, false);
      return kYes;
    }
  }
  return train(options, planner, *chosen, folder);
}

int run(const Options& options) {
  if (!options.dry_run && !(options.output.json.empty() && options.output.html.empty()))
    throw UserError("--json and --html need --dry-run: a real run's output is its own.");
  options.output.validate();
  if (!options.plan.empty()) return run_with_file(options, options.plan);
  return fs::exists("plan.json") ? run_with_file(options, "plan.json") : plan_and_run(options);
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<Options>();
  line.option("--plan", "FILE", options->plan, "The plan to apply. Default: plan.json, else one made for this machine");
  line.flag("--dry-run", options->dry_run, "Take the last step on the virtual GPU, and report as `fit` does");
  options->means.declare(line);
  line.flag("--replan", options->replan, "Forget the cached plan, and the runs that did not fit");
  options->run.declare(line);
  options->output.declare(line);
  return [options] { return run(*options); };
}

const Registration kRegistration(5, "run", "Train: plan for this machine if the command needs it, and run it", declare);

}  // namespace
}  // namespace oomless::cli::run_command

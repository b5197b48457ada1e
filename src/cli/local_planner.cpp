#include "cli/local_planner.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/coverage.h"
#include "analysis/nodes.h"
#include "base/error.h"
#include "base/files.h"
#include "base/secrets.h"
#include "launch/scratch.h"
#include "report/log_report.h"

namespace oomless::cli {
namespace {

namespace fs = std::filesystem;

std::vector<int> cards_used(const analysis::Result& result) {
  std::vector<int> cards;
  cards.reserve(result.devices.size());
  for (const analysis::Device& device : result.devices) cards.push_back(device.index);
  return cards;
}

std::vector<std::string> caveats_of(const plan::Fitting& fitting) {
  std::vector<std::string> caveats;
  const analysis::Result& planned = fitting.planned;
  if (planned.too_close) {
    caveats.push_back(fmt::format("This is too close to call: the figure is uncertain by {}.",
                                  format_bytes(planned.worst_device().uncertainty)));
  }
  if (const analysis::Host& host = planned.host; host.limit && fitting.proposal.host_bytes > 0 &&
                                                 *host.limit - host.peak < plan::host_margin_of(*host.limit) / 2) {
    caveats.push_back(fmt::format("The plan leaves only {} of host memory. Start no other large program beside it.",
                                  format_bytes(*host.limit - host.peak)));
  }
  std::vector<std::string> not_seen = planned.coverage.not_seen;
  std::erase(not_seen, "resume");  // a start that resumes is planned anew
  if (!planned.coverage.finished) {
    caveats.push_back(fmt::format("The check ended after {}.", format_plural(planned.coverage.steps, "step")));
    if (!not_seen.empty())
      caveats.back() += fmt::format(" Not seen, so not planned for: {}.", fmt::join(not_seen, ", "));
  }
  return caveats;
}

}  // namespace

void tell(std::string_view text) { std::fputs(report::paragraph(text, "oomless: ").c_str(), stderr); }

LocalPlanner::LocalPlanner(const RunOptions& options, plan::Means means, bool any_card)
    : options_(options),
      means_(std::move(means)),
      cards_(options.gpu.empty() ? local::read_cards() : local::Cards{}),
      run_(options.resolve(remarks_)),
      cache_({}, {}) {
  if (!cards_.visible.empty()) {
    remarks_.clear();
    // Which cards the command uses is known only after a check. This is the first guess.
    const auto wanted = std::min<std::ptrdiff_t>(run_.card_count, std::ssize(cards_.visible));
    choose({cards_.visible.begin(), cards_.visible.begin() + wanted});
    run_.card_count = static_cast<int>(cards_.all.size());
    if (cards_.renumbered)
      run_.extra_environment["CUDA_VISIBLE_DEVICES"] = fmt::to_string(fmt::join(cards_.visible, ","));
  } else if (options.gpu.empty() && !any_card) {
    throw UserError(fmt::format(
        "There is no plan.json here, and no card to plan for: {}. To try the command without one: oomless run "
        "--dry-run --gpu NAME -- COMMAND",
        cards_.absence));
  }
  cache_ = open_cache();
  misses_ = cache_.misses();
}

// The virtual cards are all alike, so they are like the one with the least room.
void LocalPlanner::choose(const std::vector<int>& used) {
  const local::DriverFacts* least = nullptr;
  for (const int number : used) {
    if (number < 0 || number >= std::ssize(cards_.all)) continue;
    if (least == nullptr || cards_.all[number].free < least->free) least = &cards_.all[number];
  }
  if (least == nullptr) return;
  calibration_ = local::read_calibration(cards_, *least);
  run_.card = local::calibrated(local::card_from(*least), calibration_.value_or(local::Calibration{}));
  run_.card.capacity = std::max(options_.memory.empty() ? least->free : parse_bytes(options_.memory), kMiB);
}

local::Cache LocalPlanner::open_cache() const {
  std::vector<std::string> identity = masked(options_.command), circumstances = local::lasting_variables();
  identity.push_back(fs::current_path());
  if (cards_.all.empty()) identity.push_back(run_.card.name);
  for (const local::DriverFacts& card : cards_.all) {
    identity.push_back(fmt::format("{} {}", card.name, card.total));
    circumstances.push_back(
        local::calibration_text(local::read_calibration(cards_, card).value_or(local::Calibration{})));
  }
  circumstances.push_back(
      fmt::format("{}{} {} {}", options_.as_typed(), means_.exact_only, options_.raise_oom, means_.disk));
  return {identity, circumstances};
}

Bytes LocalPlanner::room() const { return std::max(run_.card.capacity - misses_.card, run_.card.capacity / 4); }

Bytes LocalPlanner::host_room() const {
  const Bytes available = run_.host_memory.value_or(host_.available + (may_swap_ ? host_.swap : 0));
  return std::max(available - misses_.host, available / 4);
}

launch::VirtualRun LocalPlanner::virtual_run() const {
  launch::VirtualRun run = run_;
  run.host_memory = host_room();
  return run;
}

std::string LocalPlanner::card_text() const {
  const bool measured = !cards_.visible.empty() && options_.memory.empty();
  return fmt::format("{} ({}{})", run_.card.name, format_bytes(run_.card.capacity), measured ? " free" : "");
}

void LocalPlanner::forget() {
  cache_.forget_plan();
  cache_.forget_misses();
  misses_ = {};
}

std::optional<local::CachedPlan> LocalPlanner::cached_plan() {
  std::optional<local::CachedPlan> cached = cache_.plan();
  if (!cached) return std::nullopt;
  choose(cached->cards);
  may_swap_ = cached->swaps;
  const std::optional<std::string> reason = local::why_stale(*cached, room(), host_room());
  if (!reason) return cached;
  may_swap_ = false;
  tell(fmt::format("The last plan no longer holds: {}.", *reason));
  return std::nullopt;
}

CheckedRun LocalPlanner::check_unplanned(launch::VirtualRun& run, const fs::path& access_log, bool may_end_early) {
  const auto check = [&] {
    run = virtual_run();
    run.card.capacity = room();
    run.ends_when_full = may_end_early;
    run.access_log = access_log;
    return check_run(run, remarks_);
  };
  may_swap_ = false;
  CheckedRun unplanned = check();
  choose(cards_used(unplanned.result));
  // Swap is no place for a plan's tensors, but a run that leans on it by itself must still start.
  const Bytes host_need = unplanned.result.host.peak;
  may_swap_ = !run_.host_memory && host_need > host_room() && host_need <= host_room() + host_.swap;
  if (may_swap_) tell(fmt::format("The run needs {} of host memory, so it will swap.", format_bytes(host_need)));
  if (may_swap_ || room() != run.card.capacity || run_.card.name != run.card.name) unplanned = check();
  return unplanned;
}

plan::Means LocalPlanner::means_for(const CheckedRun& unplanned) const {
  plan::Means means = means_;
  if (calibration_) means.left_out = calibration_->failed_fixes;
  // Each node plans alone, and all ranks would have to apply this one together.
  if (analysis::placement_of(unplanned.trace).nodes > 1) means.left_out.emplace_back("shard_optimizer");
  return means;
}

// Following a large model to its end takes minutes, and only the run that fits has to get there.
FittedRun LocalPlanner::search(const fs::path& access_log) {
  launch::VirtualRun run;
  const bool follows_to_end = !run_.steps && !run_.quick && run_.until.empty() && !run_.resume && !run_.raise_oom;
  CheckedRun unplanned = check_unplanned(run, access_log, follows_to_end);
  if (calibration_ && !calibration_->failed_fixes.empty() && !unplanned.result.fits) {
    tell(fmt::format("Left out, as they failed `oomless selftest` on this card: {}.",
                     fmt::join(calibration_->failed_fixes, ", ")));
  }
  if (analysis::saw_only_first_steps(unplanned.result.coverage)) {
    const plan::Means means = means_for(unplanned);
    if (auto fitted = fit_from_first_steps(run, std::move(unplanned), means, remarks_)) return std::move(*fitted);
    tell("The first steps were not enough to plan from, so the whole run is checked.");
    unplanned = check_unplanned(run, access_log, false);
  }
  run.ends_when_full = false;
  run.access_log.reset();
  const plan::Means means = means_for(unplanned);
  return fit_run(run, std::move(unplanned), means, remarks_);
}

FittedRun LocalPlanner::plan() {
  tell(fmt::format("Planning for {} and {} of host memory{}{}.", card_text(), format_bytes(host_room()),
                   host_.limited_by_group && !run_.host_memory ? ", within this container's limit" : "",
                   calibration_ ? ", with the calibration of `oomless selftest`" : ""));
  if (misses_.card > 0) {
    tell(fmt::format("An earlier run did not fit, so {} of the card is left free. --replan forgets that.",
                     format_bytes(run_.card.capacity - room())));
  }
  const launch::Scratch folder;
  const fs::path access_log = folder.path() / "accesses";
  const fs::file_time_type began = fs::file_time_type::clock::now();
  FittedRun fitted = search(access_log);
  dependencies_ = local::dependencies_in(fs::exists(access_log) ? read_file(access_log) : "", began);

  // What is left free after a miss is a guess, and no reason to refuse the smallest plan there is.
  plan::Fitting& fitting = fitted.fitting;
  const analysis::Device& device = fitting.planned.worst_device();
  if (!fitting.found && misses_.card > 0 && !device.growth && device.required <= run_.card.capacity &&
      fitting.planned.host.peak <= host_room()) {
    fitting.found = true;
    tell("No plan leaves that much free. This is the smallest, and it may run out of memory again.");
  }
  return fitted;
}

local::CachedPlan LocalPlanner::keep(const FittedRun& fitted) {
  const plan::Fitting& fitting = fitted.fitting;
  local::CachedPlan cached{.proposal = fitting.proposal,
                           .cards = cards_used(fitting.planned),
                           .nodes = analysis::placement_of(fitted.unplanned.trace).nodes,
                           .room = room(),
                           .unplanned_required = fitted.unplanned.result.worst_device().required,
                           .required = fitting.planned.worst_device().required,
                           .margin = fitting.margin,
                           .host_peak = fitting.planned.host.peak,
                           .swaps = may_swap_,
                           .from_first_steps = analysis::saw_only_first_steps(fitted.unplanned.result.coverage),
                           .caveats = caveats_of(fitting),
                           .dependencies = std::move(dependencies_)};
  cached.proposal.slowdown =
      plan::simulated_slowdown(fitted.unplanned.result, fitting.planned).value_or(fitting.proposal.slowdown);
  const auto is_torch = [](const local::Dependency& file) { return file.path.ends_with("/torch/__init__.py"); };
  try {
    if (std::ranges::none_of(cached.dependencies, is_torch))
      throw UserError("The files that it reads could not be seen.");
    cache_.keep(cached);
  } catch (const UserError& error) {
    tell(fmt::format("{} So the next start will plan again.", error.what()));
  }
  cached.dependencies = {};
  return cached;
}

void LocalPlanner::remember_miss(Bytes& left_free, Bytes more, std::string_view of_what) {
  left_free = std::max(left_free, more);
  try {
    cache_.forget_plan();
    cache_.keep(misses_);
    tell(fmt::format("Nothing was restarted. Run the same command again, and its plan will leave {} of {} free.",
                     format_bytes(left_free), of_what));
  } catch (const UserError& error) {
    tell(fmt::format("{} So this cannot be remembered: give --memory or --host-memory less than there is.",
                     error.what()));
  }
}

void LocalPlanner::learn(const local::CachedPlan& used, const fs::path& errors, bool failed) {
  const std::optional<oomlog::Log> log = local::errors_left_in(errors, failed);
  const bool killed = failed && local::read_host_memory().kills > host_.kills;
  if (!log && !killed) return;
  const oomlog::Error* error = log ? &log->errors.front() : nullptr;
  const bool on_card = error != nullptr && oomlog::facts_of(error->wording).memory == oomlog::Memory::gpu;
  std::fputs("\n", stderr);
  tell(fmt::format("The run {}, although it was expected to need {} of {}.",
                   error ? "ran out of memory" : "failed, and the kernel killed a process for lack of host memory",
                   format_bytes(on_card ? used.required : used.host_peak),
                   on_card ? card_text() : format_bytes(host_room()) + " on the host"));
  if (error != nullptr) std::fputs(masked("\n" + report::errors_text({.errors = {*error}}, {})).c_str(), stderr);

  if (on_card) {
    // Other ranks are other processes too.
    if (const Bytes taken = used.cards.size() == 1 ? local::taken_by_others(error->figures, run_.card.capacity) : 0) {
      return tell(
          fmt::format("Other processes took {} of the card after the start. Nothing was restarted. The next "
                      "start plans for what is free then; --memory leaves room for them.",
                      format_bytes(taken)));
    }
    const Bytes shortfall = local::shortfall_of(error->figures);
    remember_miss(misses_.card, local::to_leave_free(run_.card.capacity, used.required, shortfall), "the card");
  } else if (used.proposal.host_bytes > 0 && (error == nullptr || error->wording != oomlog::Wording::shared_memory)) {
    const Bytes available = host_room() + misses_.host;
    remember_miss(misses_.host, local::to_leave_free(available, used.host_peak, 0), "host memory");
  } else {
    tell("Nothing was restarted. Another plan would not help, as the plan is not what takes that memory.");
  }
}

}  // namespace oomless::cli

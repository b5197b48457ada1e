#include "report/fit_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "analysis/coverage.h"
#include "base/text.h"
#include "report/timeline_report.h"

namespace oomless::report {
namespace {

constexpr std::size_t kFixesShown = 14;

std::string fix_table(const plan::Plan& plan, const Style& style) {
  const std::size_t shown = std::min(plan.fixes.size(), kFixesShown);
  std::size_t width = 0;
  for (std::size_t row = 0; row < shown; ++row) width = std::max(width, plan.fixes[row].id.size());
  std::string text =
      style.dim(fmt::format("  {:>10}  {:<{}}  {:<8}  {}", "saves", "fix", width, "class", "target")) + "\n";
  for (std::size_t row = 0; row < shown; ++row) {
    const plan::Fix& fix = plan.fixes[row];
    text += fmt::format("  {:>10}  {:<{}}  {:<8}  {}\n", fix.saves > 0 ? format_bytes(fix.saves) : "-", fix.id, width,
                        name(fix.kind()), fix.target == plan::kEverywhere ? "-" : printable(fix.target));
  }
  if (shown < plan.fixes.size()) text += fmt::format("  and {} smaller ones\n", plan.fixes.size() - shown);
  return text;
}

std::string slowdown_text(const plan::Proposal& proposal, const analysis::Result& unplanned,
                          const analysis::Result& planned) {
  const std::optional<double> slowdown = plan::simulated_slowdown(unplanned, planned);
  if (!slowdown || !unplanned.timeline || !unplanned.timeline->step)
    return fmt::format("Estimated step time: {:.2f} times the unplanned run's", proposal.slowdown);
  return fmt::format("That is {:.2f} times the unplanned run's {} on a card that is large enough", *slowdown,
                     format_seconds(unplanned.timeline->step->seconds));
}

std::string costs(const plan::Proposal& proposal, const analysis::Result& unplanned, const analysis::Result& planned) {
  std::string text = slowdown_text(proposal, unplanned, planned);
  if (proposal.recomputed_flops_ratio >= 0.0005) {
    text += fmt::format(", with {:.1f}% more arithmetic", 100 * proposal.recomputed_flops_ratio);
  }
  text += fmt::format(". The host needs {}", format_bytes(planned.host.peak));
  if (proposal.host_bytes > 0 && proposal.host_bytes < planned.host.peak)  // an estimate, beside a measurement
    text += fmt::format("; about {} of what it holds is the plan's", format_bytes(proposal.host_bytes));
  if (planned.host.pinned > 0) text += fmt::format(", and {} is pinned", format_bytes(planned.host.pinned));
  return step_text(planned) + paragraph(text + ".");
}

std::string as_far_as(const analysis::Coverage& coverage) {
  if (coverage.stop_reason.empty() || !coverage.steps) return "";
  return fmt::format(", as far as step {}", format_count(coverage.steps));
}

std::string caveats(const plan::Fitting& fitting) {
  std::string text;
  const analysis::Result& planned = fitting.planned;
  if (fitting.found && planned.too_close) {
    text += paragraph(fmt::format("This is too close to call: the figure is uncertain by {}.",
                                  format_bytes(planned.worst_device().uncertainty)));
  }
  const std::vector<std::string>& not_seen = planned.coverage.not_seen;
  const auto was_seen = [&](std::string_view what) { return std::ranges::count(not_seen, what) == 0; };
  if (!planned.coverage.finished && !not_seen.empty()) {
    text += paragraph(
        fmt::format("Not seen, so not planned for: {}. --until and --resume run further.", fmt::join(not_seen, ", ")));
  } else if (was_seen("save") && !was_seen("resume")) {
    text += paragraph("A start from a checkpoint was not seen. --resume plans for that too.");
  }
  for (const analysis::Guess& guess : planned.guesses) {
    if (!guess.decided_shape) continue;
    text += paragraph(
        fmt::format("A guessed value decided a shape at {}:{}.", base_name(guess.place.file), guess.place.line));
  }
  for (const std::string& remark : fitting.remarks) text += paragraph(remark);
  for (const std::string& remark : planned.coverage.remarks) text += paragraph(remark);
  return text;
}

std::string no_plan_text(const std::string& card, Bytes unplanned_need, const plan::Fitting& fitting,
                         const Style& style) {
  const analysis::Device& device = fitting.planned.worst_device();
  std::string text = style.bad(fmt::format("No plan fits {}.", card));
  if (fitting.proposal.plan.fixes.empty()) {
    text += fmt::format(" The run needs {}.\n\n", format_bytes(unplanned_need));
  } else {
    text += fmt::format(" The smallest size reached is {}, down from {}.\n\n{}\n", format_bytes(device.required),
                        format_bytes(unplanned_need), fix_table(fitting.proposal.plan, style));
  }
  text += paragraph(fitting.obstacle) + caveats(fitting);
  const Bytes gap = device.required - device.capacity;
  text +=
      "\n" + style.bold(gap > 0 ? fmt::format("To close the gap of {}", format_bytes(gap)) : "What would help") + "\n";
  for (const plan::Advice& advice : fitting.advice) text += paragraph(advice.text, "  - ");
  return text;
}

nlohmann::ordered_json plan_json(const plan::Proposal& proposal) {
  return {{"fixes", nlohmann::ordered_json::parse(plan::plan_text(proposal.plan))["fixes"]},
          {"exact", proposal.plan.exact()},
          {"predicted_slowdown", proposal.slowdown},
          {"recomputed_flops_ratio", proposal.recomputed_flops_ratio},
          {"host_bytes", proposal.host_bytes},
          {"predicted_peak_allocated", proposal.peak_allocated},
          {"predicted_required", proposal.required}};
}

}  // namespace

std::string fit_text(const trace::Trace& trace, const analysis::Result& unplanned, const plan::Fitting& fitting,
                     const std::string& plan_file, const Style& style) {
  const analysis::Device& device = fitting.planned.worst_device();
  const std::string card = fmt::format("{} ({})", trace.card.name, format_bytes(device.capacity));
  const Bytes unplanned_need = unplanned.worst_device().required;
  if (!fitting.found) return no_plan_text(card, unplanned_need, fitting, style);
  const plan::Plan& plan = fitting.proposal.plan;
  if (plan.fixes.empty()) {
    return fmt::format("{} It needs {}, so {} is empty.\n{}", style.good(fmt::format("Already fits on {}.", card)),
                       format_bytes(device.required), plan_file, caveats(fitting));
  }
  std::string text = fmt::format(
      "{} It needs {}, down from {}{}.\n\n{}\n", style.good(fmt::format("Fits on {} with {}.", card, plan_file)),
      format_bytes(device.required), analysis::saw_only_first_steps(unplanned.coverage) ? "at least " : "",
      format_bytes(unplanned_need), fix_table(plan, style));
  text += paragraph(
      fmt::format("A virtual run with the plan confirmed this{}. It leaves {} free; the aim was a margin of {}.",
                  as_far_as(fitting.planned.coverage), format_bytes(device.capacity - device.required),
                  format_bytes(fitting.margin)));
  text +=
      paragraph(plan.exact() ? "Every fix is exact: the arithmetic is the same."
                             : "Results will differ by rounding, as some sums are reordered. --exact rules that out.");
  text += costs(fitting.proposal, unplanned, fitting.planned) + caveats(fitting) + races_text(fitting.planned, style);
  const std::string command = printable(shell_words(trace.command));
  return text + fmt::format("\nNext: oomless verify --plan {0} -- {1}\n      oomless run --plan {0} -- {1}\n",
                            plan_file, command);
}

void add_fit_json(nlohmann::ordered_json& report, const analysis::Result& unplanned, const plan::Fitting& fitting) {
  report["plan"] = fitting.found ? plan_json(fitting.proposal) : nullptr;
  report["unplanned_required"] = unplanned.worst_device().required;
  if (analysis::saw_only_first_steps(unplanned.coverage)) report["unplanned_is_lower_bound"] = true;
  report["unplanned_timeline"] = step_json(unplanned);
  report["margin"] = fitting.margin;
  report["trials"] = fitting.trials;
  report["search_seconds"] = fitting.search_seconds;
  report["plan_remarks"] = fitting.remarks;
  if (fitting.found) return;
  report["smallest"] = plan_json(fitting.proposal);
  report["smallest"]["required"] = fitting.planned.worst_device().required;
  report["obstacle"] = fitting.obstacle;
  report["advice"] = nlohmann::ordered_json::array();
  for (const plan::Advice& advice : fitting.advice) {
    report["advice"].push_back({{"id", advice.id}, {"text", advice.text}, {"saves", advice.saves}});
    if (advice.required > 0) report["advice"].back().update({{"required", advice.required}, {"fits", advice.fits}});
  }
}

}  // namespace oomless::report

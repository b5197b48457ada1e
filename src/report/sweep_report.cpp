#include "report/sweep_report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "report/table.h"

namespace oomless::report {
namespace {

using analysis::Measurement;
using analysis::Sweep;
using analysis::SweepPoint;
using analysis::Trend;
using Json = nlohmann::ordered_json;

constexpr int kBarWidth = 24;

std::string choice_text(const analysis::Choice& choice, std::string_view without = {}) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : choice) {
    if (name != without) parts.push_back(fmt::format("{}={}", name, value));
  }
  return printable(fmt::format("{}", fmt::join(parts, ", ")));
}

std::vector<std::string> card_ids(const Measurement& measured, const Card& card) {
  std::vector<std::string> ids;
  if (!measured.failure.empty()) return ids;
  for (const Card& other : analysis::cards_with_room(measured.required, card)) ids.push_back(other.id);
  return ids;
}

std::string summary(const Sweep& sweep) {
  std::vector<std::string> matter, flat;
  for (const Trend& trend : sweep.trends) {
    if (trend.growth != "unknown") (trend.growth == "flat" ? flat : matter).push_back(trend.name);
  }
  std::string text;
  if (!matter.empty())
    text = fmt::format("What matters{}: {}.", matter.size() > 1 ? ", most first" : "", fmt::join(matter, ", "));
  if (!flat.empty()) text += fmt::format("{}What hardly matters: {}.", text.empty() ? "" : " ", fmt::join(flat, ", "));
  return text.empty() ? "No setting has two values that ran." : printable(text);
}

std::string growth_text(const Trend& trend) {
  if (trend.growth == "unknown") return "one value only";
  if (trend.growth == "flat") return "flat: it hardly matters";
  if (!trend.numeric) return fmt::format("the need differs by a factor of {:.2f}", trend.factor);
  return fmt::format("{}: twice the value needs {:.2f} times the memory{}", trend.growth, trend.factor,
                     trend.growth == "grows" ? " (a third value would show the curve)" : "");
}

std::string trend_text(const Sweep& sweep, const Trend& trend, Bytes most, const Style& style) {
  Rows rows;
  std::string failures;
  for (const SweepPoint& point : trend.points) {
    const Measurement& measured = point.measured;
    if (!measured.failure.empty()) {
      rows.push_back({point.value, "", "", "the script failed"});
      failures += paragraph(fmt::format("With {}: {}", point.value, measured.failure));
      continue;
    }
    const std::vector<std::string> cards = card_ids(measured, sweep.card);
    rows.push_back(
        {point.value, format_bytes(measured.required), std::string(1 + measured.required * (kBarWidth - 1) / most, '#'),
         fmt::format("{}{}", measured.fits ? "fits" : "does not fit", measured.too_close ? ", too close to call" : ""),
         cards.empty() ? "no known card" : "from " + cards.front() + " up"});
  }
  std::string text = fmt::format("{}  {}\n", style.bold(printable(trend.name)), growth_text(trend)) +
                     columns(rows, ">><<<") + failures;
  const std::string others = sweep.base.size() > 1 ? ", with " + choice_text(sweep.base, trend.name) : "";
  if (!trend.largest_fitting) return text + fmt::format("  No value fits{}.\n\n", others);
  const bool all = std::ranges::all_of(trend.points, [](const SweepPoint& point) { return point.measured.fits; });
  return text + fmt::format("  Largest that fits: {}{}{}.\n\n",
                            style.good(printable(trend.name + "=" + *trend.largest_fitting)),
                            all ? " (the largest tried)" : "", others);
}

Json measurement_json(const Measurement& measured, const Card& card) {
  if (!measured.failure.empty()) return {{"failure", measured.failure}};
  return {{"fits", measured.fits},
          {"required", measured.required},
          {"peak_allocated", measured.peak_allocated},
          {"cause", measured.cause.empty() ? Json() : Json(measured.cause)},
          {"cards", card_ids(measured, card)}};
}

}  // namespace

std::string sweep_text(const Sweep& sweep, const Style& style) {
  std::string text = fmt::format("{}\nNeed on {} ({}), one setting at a time:\n\n", style.bold(summary(sweep)),
                                 sweep.card.name, format_bytes(sweep.card.capacity));
  Bytes most = 1;
  for (const Trend& trend : sweep.trends) {
    for (const SweepPoint& point : trend.points) most = std::max(most, point.measured.required);
  }
  for (const Trend& trend : sweep.trends) text += trend_text(sweep, trend, most, style);
  if (!sweep.at_base.failure.empty()) return text;
  if (!sweep.anything_fits() && sweep.at_base.cause == "static_state") {
    text += paragraph(
                "Weights, gradients and optimizer state alone are too much for this card. `oomless fit` can move "
                "some of them off it.",
                "") +
            '\n';
  }
  const std::vector<std::string> cards = card_ids(sweep.at_base, sweep.card);
  if (cards.empty())
    return text + paragraph(fmt::format("With {}, no known card has room.", choice_text(sweep.base)), "");
  return text + paragraph(fmt::format("With {}, these cards have room: {}. Another card may choose other kernels, so "
                                      "confirm with `oomless check --gpu NAME`.",
                                      choice_text(sweep.base), fmt::join(cards, ", ")),
                          "");
}

Json sweep_json(const Sweep& sweep) {
  Json settings = Json::array();
  for (const Trend& trend : sweep.trends) {
    Json points = Json::array();
    for (const SweepPoint& point : trend.points) {
      points.push_back({{"value", point.value}, {"searched", point.searched}});
      points.back().update(measurement_json(point.measured, sweep.card));
    }
    settings.push_back({{"name", trend.name},
                        {"growth", trend.growth},
                        {"factor", trend.factor},
                        {"largest_fitting", trend.largest_fitting ? Json(*trend.largest_fitting) : Json()},
                        {"points", std::move(points)}});
  }
  Json base = measurement_json(sweep.at_base, sweep.card);
  base["values"] = sweep.base;
  return {{"format", 1},
          {"fits", sweep.anything_fits()},
          {"gpu", sweep.card.id},
          {"capacity", sweep.card.capacity},
          {"base", std::move(base)},
          {"settings", std::move(settings)}};
}

}  // namespace oomless::report

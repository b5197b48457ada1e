#include "report/diff_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "report/table.h"

namespace oomless::report {
namespace {

using analysis::Change;
using Json = nlohmann::ordered_json;

constexpr std::size_t kRowsShown = 8, kDetailShown = 60;

std::string section(std::string_view heading, const std::vector<Change>& changes, const Style& style) {
  if (changes.empty()) return "";
  Rows rows;
  for (std::size_t at = 0; at < std::min(changes.size(), kRowsShown); ++at) {
    const Change& change = changes[at];
    rows.push_back({(change.after > change.before ? "+" : "") + format_bytes(change.after - change.before),
                    format_bytes(change.before), "->", format_bytes(change.after),
                    change.name + "  " + change.detail.substr(0, kDetailShown)});
  }
  std::string text = '\n' + style.bold(heading) + '\n' + columns(rows, ">><><");
  if (changes.size() > kRowsShown) text += fmt::format("  and {} more, in --json\n", changes.size() - kRowsShown);
  return text;
}

Json change_json(const Change& change) {
  return {{"name", change.name}, {"detail", change.detail}, {"before", change.before}, {"after", change.after}};
}

Json changes_json(const std::vector<Change>& changes) {
  Json json = Json::array();
  for (const Change& change : changes) json.push_back(change_json(change));
  return json;
}

}  // namespace

std::string diff_text(const analysis::Diff& diff, std::string_view first, std::string_view second, const Style& style) {
  const Bytes growth = diff.peak.after - diff.peak.before;
  const std::string heading =
      growth == 0 ? fmt::format("{} and {} both peak at {}, and hold {}.", first, second, format_bytes(diff.peak.after),
                                diff.equal() ? "the same" : "different things")
                  : fmt::format("{} peaks {} {} than {}: {} instead of {}.", second, format_bytes(std::abs(growth)),
                                growth > 0 ? "higher" : "lower", first, format_bytes(diff.peak.after),
                                format_bytes(diff.peak.before));
  return style.bold(printable(heading)) + '\n' + section("By kind", diff.kinds, style) +
         section("By module", diff.module_groups, style) + section("By line", diff.lines, style) +
         section("Peak of each phase", diff.phases, style);
}

Json diff_json(const analysis::Diff& diff) {
  return {{"format", 1},
          {"equal", diff.equal()},
          {"peak_allocated", {{"before", diff.peak.before}, {"after", diff.peak.after}}},
          {"kinds", changes_json(diff.kinds)},
          {"modules", changes_json(diff.modules)},
          {"lines", changes_json(diff.lines)},
          {"phases", changes_json(diff.phases)}};
}

}  // namespace oomless::report

#include "analysis/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/strings.h"
#include "base/text.h"

namespace oomless::analysis {
namespace {

using Changes = std::map<std::string, Change>;

struct Tables {
  Changes kinds, phases, modules, module_groups, lines;
};

std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (std::size_t at = 0; at <= name.size();) {
    const std::size_t dot = std::min(name.find('.', at), name.size());
    const std::string_view part = name.substr(at, dot - at);
    pattern += at == 0 ? "" : ".";
    pattern += std::ranges::all_of(part, is_digit) ? "*" : part;
    at = dot + 1;
  }
  return pattern;
}

void count(Tables& tables, const trace::Process& process, const Device& device, Bytes Change::*side) {
  const auto add = [side](Changes& table, const std::string& key, std::string_view name, std::string_view detail,
                          Bytes bytes) {
    Change& change = table[key];
    change.name = name;
    change.detail = detail;
    change.*side += bytes;
  };
  for (std::size_t at = 0; at < device.phase_peaks.size(); ++at) {
    add(tables.phases, std::to_string(at), trace::kPhaseNames[at], "", device.phase_peaks[at]);
  }
  for (const trace::Id id : device.blocks_at_peak) {
    const trace::Block& block = process.blocks[id];
    add(tables.kinds, std::string(name(block.role)), name(block.role), "", block.size);
    if (block.module != trace::kNone) {
      const trace::Module& module = process.modules[block.module];
      const std::string group = without_numbers(module.name);
      add(tables.modules, module.name, module.name, module.type, block.size);
      add(tables.module_groups, group + ' ' + module.type, group, module.type, block.size);
    }
    if (block.frame == trace::kNone) {
      add(tables.lines, "", "(no line)", "", block.size);
      continue;
    }
    // An edit moves lines and may rename the script, so a line is known by its text where the trace has it.
    const trace::Frame& frame = process.frames[block.frame];
    const std::string place = fmt::format("{}:{}", base_name(frame.file), frame.line);
    add(tables.lines, frame.source.empty() ? place : frame.function + ' ' + frame.source, place, frame.source,
        block.size);
  }
}

std::vector<Change> differing(const Changes& table) {
  std::vector<Change> changes;
  for (const auto& [key, change] : table) {
    if (change.before != change.after) changes.push_back(change);
  }
  std::ranges::stable_sort(changes, std::greater(),
                           [](const Change& change) { return std::abs(change.after - change.before); });
  return changes;
}

}  // namespace

bool Diff::equal() const {
  return peak.before == peak.after && kinds.empty() && phases.empty() && modules.empty() && lines.empty();
}

Diff diff(const trace::Trace& first, const Device& before, const trace::Trace& second, const Device& after) {
  Tables tables;
  count(tables, first.processes[before.process], before, &Change::before);
  count(tables, second.processes[after.process], after, &Change::after);
  return {.peak = {"peak", "", before.peak_allocated, after.peak_allocated},
          .kinds = differing(tables.kinds),
          .phases = differing(tables.phases),
          .modules = differing(tables.modules),
          .lines = differing(tables.lines),
          .module_groups = differing(tables.module_groups)};
}

}  // namespace oomless::analysis

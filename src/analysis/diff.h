// What two runs hold differently at their peaks.
#pragma once

#include <string>
#include <vector>

#include "analysis/result.h"

namespace oomless::analysis {

struct Change {
  std::string name, detail;
  Bytes before = 0, after = 0;
};

// Only what differs, the largest change first.
struct Diff {
  Change peak;
  std::vector<Change> kinds, phases, modules, lines;
  std::vector<Change> module_groups;  // numbered modules together: "Net.blocks.*.attention"

  [[nodiscard]] bool equal() const;
};

Diff diff(const trace::Trace& first, const Device& before, const trace::Trace& second, const Device& after);

}  // namespace oomless::analysis

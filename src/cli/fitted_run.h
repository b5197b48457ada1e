#pragma once

#include <optional>

#include "cli/checked_run.h"
#include "plan/fitting.h"

namespace oomless::cli {

struct FittedRun {
  CheckedRun unplanned;
  plan::Fitting fitting;
  std::optional<CheckedRun> planned;  // with `fitting`'s plan, unless that is empty
};

// Searches for a plan, and checks the command again with each one that the search proposes.
FittedRun fit_run(const launch::VirtualRun& run, CheckedRun unplanned, bool exact_only,
                  const std::vector<std::string>& remarks);

}  // namespace oomless::cli

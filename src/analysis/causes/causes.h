#pragma once

#include <vector>

#include "analysis/result.h"

namespace oomless::analysis {

// Largest first. A run that fits gets only the faults that harm it anyway. `result` is complete but for its causes.
std::vector<Cause> find_causes(const trace::Trace& trace, const Result& result);

}  // namespace oomless::analysis

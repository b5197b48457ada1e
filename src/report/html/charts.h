// The data that report.js draws, as JSON.
#pragma once

#include <string>

#include "analysis/result.h"

namespace oomless::report {

// Memory by kind over the run. Each point is the fullest moment of its stretch, so no peak is lost.
std::string timeline_json(const trace::Trace& trace, const analysis::Result& result, const analysis::Device& device);
// What is live at the peak, as a tree of modules, or of callers where the trace knows no modules.
std::string peak_tree_json(const trace::Process& process, const analysis::Device& device);

}  // namespace oomless::report

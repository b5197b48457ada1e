// The start of a trace file: what was run, on which card.
#pragma once

#include <string>
#include <string_view>

#include "trace/trace.h"

namespace oomless::trace {

// A trace file with no process in it yet.
std::string empty_trace_file(const Trace& run);
// Fills everything but `processes`. Throws UserError.
void read_description(std::string_view json, Trace& run);

}  // namespace oomless::trace

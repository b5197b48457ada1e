#pragma once

#include "analysis/result.h"
#include "trace/trace.h"

namespace oomless::analysis {

// `devices` is empty if nothing was ever allocated on a GPU.
Result analyse(const trace::Trace& trace);

Place place_of(const trace::Process& process, trace::Id frame);
// The blocks on `device` that are live just after `event`.
std::vector<trace::Id> live_blocks(const trace::Process& process, int device, trace::Id event);
// The tensor that the failing request was for; null for an operator's own scratch memory.
const trace::Layout* requested_layout(const trace::Process& process, const Oom& oom);
// The shape that the script's own line gave a block; null if no tensor fills it.
const trace::Layout* layout_as_written(const trace::Process& process, trace::Id block);
// "4 x 8 x 65,536 x 65,577 float32"
std::string describe(const trace::Layout& layout);

}  // namespace oomless::analysis

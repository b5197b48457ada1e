#pragma once

#include "trace/trace.h"

namespace oomless::trace {

// Gives a role to imported blocks that have none, by the phase that made them and by how long they live.
// The first `earlier` blocks are older than the recording.
void infer_roles(Process& process, std::size_t earlier);

}  // namespace oomless::trace

// Whether a card holds its process, and at what capacity it would.
#pragma once

#include <optional>

#include "analysis/result.h"

namespace oomless::analysis {

// Sets `fits`, `required`, `uncertainty` and `growth` of a measured device, and returns where it first fails.
std::optional<Oom> judge(const trace::Trace& trace, Device& device);

}  // namespace oomless::analysis

// Why a script ended with an error, as far as the virtual GPU may have had a part in it.
#pragma once

#include <optional>
#include <string>

#include "analysis/result.h"

namespace oomless::analysis {

// A guessed value that the failing code used.
std::optional<Place> guess_behind_failure(const trace::Trace& trace);
// The call that the virtual GPU refused last, and where.
std::optional<std::string> unsupported_call(const trace::Trace& trace);

}  // namespace oomless::analysis

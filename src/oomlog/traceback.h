#pragma once

#include <vector>

#include "oomlog/log.h"
#include "oomlog/passage.h"

namespace oomless::oomlog {

// The traceback that ends at `lines[message]`, outermost frame first, as Python, IPython, rich or pytest print it.
// It starts no earlier than `lines[first]`.
std::vector<Frame> traceback_before(const std::vector<Passage::Line>& lines, std::size_t message, std::size_t first);

}  // namespace oomless::oomlog

#pragma once

#include <string_view>
#include <vector>

namespace oomless::oomlog {

// The offsets at which a message may be, ascending. This is the one pass that sees every byte of a log.
std::vector<std::size_t> suspicious_offsets(std::string_view text);

}  // namespace oomless::oomlog

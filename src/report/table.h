#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace oomless::report {

using Rows = std::vector<std::vector<std::string>>;

// Indented, printable columns. `alignment` has a '<' or a '>' for each.
std::string columns(const Rows& rows, std::string_view alignment);

}  // namespace oomless::report

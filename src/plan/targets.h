#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace oomless::plan {

// The modules that a fix's target stands for: "blocks.{0..2}" for three, "block.{norm,project}" for two.
std::vector<std::string> modules_of(std::string_view target);

}  // namespace oomless::plan

#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace oomless {

// Text from a script or a file, made safe for a terminal and for JSON: control characters other than newline and
// tab, and bytes that are not UTF-8, become '?'.
std::string printable(std::string_view text);
// The words as one would type them into a shell.
std::string shell_words(const std::vector<std::string>& words);
std::string_view base_name(std::string_view path);

}  // namespace oomless

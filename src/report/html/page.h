#pragma once

#include <string>
#include <string_view>

namespace oomless::report {

// Safe between tags and in a quoted attribute.
std::string escaped(std::string_view text);
// `body` is HTML; `title` is text.
std::string page(std::string_view title, std::string_view body);

}  // namespace oomless::report

#pragma once

#include <string>
#include <string_view>

namespace oomless::report {

// Colour for a terminal, and nothing otherwise.
struct Style {
  bool colour = false;

  // Colour only if stdout is a terminal and NO_COLOR is unset.
  static Style for_stdout();
  [[nodiscard]] std::string bold(std::string_view text) const { return paint("1", text); }
  [[nodiscard]] std::string dim(std::string_view text) const { return paint("2", text); }
  [[nodiscard]] std::string good(std::string_view text) const { return paint("1;32", text); }
  [[nodiscard]] std::string bad(std::string_view text) const { return paint("1;31", text); }
  [[nodiscard]] std::string warning(std::string_view text) const { return paint("1;33", text); }

 private:
  [[nodiscard]] std::string paint(std::string_view code, std::string_view text) const;
};

// Printable lines of at most 100 columns, each ending in a newline. `lead` starts the first and sets the indent.
std::string paragraph(std::string_view text, std::string_view lead = "  ");

}  // namespace oomless::report

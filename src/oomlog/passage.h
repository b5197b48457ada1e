// A stretch of a log as plain lines, with what terminals, JSON and HTML did to it undone.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace oomless::oomlog {

class Passage {
 public:
  struct Line {
    std::string_view text;
    int writer = -1;  // tells apart the processes that share the log
    int rank = -1;
  };

  explicit Passage(std::string_view raw);
  Passage(const Passage&) = delete;

  [[nodiscard]] const std::vector<Line>& lines() const { return lines_; }
  // Where in `raw` a character of one of the lines came from.
  [[nodiscard]] std::size_t origin(const char* character) const { return origins_[character - text_.data()]; }

 private:
  void unescape(std::string_view raw);
  void split();

  std::string text_;
  std::vector<std::uint32_t> origins_;
  std::vector<Line> lines_;
};

// `line` without the prefix that a logger put both on it and on the line that starts with `lead`.
std::string_view without_shared_prefix(std::string_view line, std::string_view lead);

}  // namespace oomless::oomlog

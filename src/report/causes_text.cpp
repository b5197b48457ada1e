#include "report/causes_text.h"

#include <fmt/format.h>

#include <set>

#include "base/text.h"

namespace oomless::report {
namespace {

// Each sentence is said once, though several causes may give it.
std::string advice(std::string_view label, const std::vector<std::string>& sentences, std::set<std::string>& said) {
  std::string text = std::string(label);
  for (const std::string& sentence : sentences) {
    if (said.insert(sentence).second) text += " " + sentence;
  }
  return text == label ? "" : paragraph(text, "    ");
}

}  // namespace

std::string place_text(const analysis::Place& place, const Style& style, std::string_view lead) {
  if (place.file.empty()) return "";
  std::string where = printable(base_name(place.file));
  if (place.line > 0) where += fmt::format(":{}", place.line);
  return fmt::format("{}{}{}{}\n", lead, style.bold(where), place.source.empty() ? "" : "  ", printable(place.source));
}

std::string causes_text(const std::vector<analysis::Cause>& causes, const Style& style, const analysis::Place& shown) {
  std::string text;
  std::set<std::string> said;
  for (const analysis::Cause& cause : causes) {
    text += paragraph((&cause == causes.data() ? "" : "Also: ") + cause.text);
    if (cause.place.file != shown.file || cause.place.line != shown.line)
      text += place_text(cause.place, style, "    ");
    text += advice("Helps:", cause.helps, said) + advice("Will not help:", cause.does_not_help, said) + '\n';
  }
  return text;
}

}  // namespace oomless::report

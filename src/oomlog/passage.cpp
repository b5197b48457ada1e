#include "oomlog/passage.h"

#include <array>
#include <charconv>
#include <optional>

#include "base/strings.h"
#include "oomlog/decoder.h"

namespace oomless::oomlog {
namespace {

using namespace std::string_view_literals;

// `text` is never longer than what it replaces.
struct Replacement {
  std::size_t length;
  std::string text;

  Replacement(std::size_t length, std::string_view text) : length(length), text(text) {}
};

constexpr std::pair<std::string_view, std::string_view> kSpellings[]{
    {"\r\n", "\n"},        {"\r", "\n"},          {"\0"sv, ""},          {"&gt;", ">"},          {"&lt;", "<"},
    {"&quot;", "\""},      {"&amp;gt;", ">"},     {"&amp;nbsp;", " "},   {"&amp;", "&"},         {"&nbsp;", " "},
    {"&apos;", "'"},       {"\xc2\xa0", " "},     {"\xe2\x80\xaf", " "}, {"\xe2\x80\x9c", "\""}, {"\xe2\x80\x9d", "\""},
    {"\xe2\x94\x82", "|"}, {"\xe2\x88\x92", "-"}, {"\xef\xbb\xbf", ""},  {"\xe2\x80\x8b", ""},   {"#012", "\n"},
    {"%20", " "},          {"%0A", "\n"}};

std::string character(char32_t code) {
  std::string text;
  append_utf8(text, code > 0xffff || (code >= 0xd800 && code < 0xe000) ? '?' : code);
  for (const auto& [spelling, meaning] : kSpellings) {
    if (text == spelling) return std::string(meaning);
  }
  return text;
}

// A colour or cursor code. Its escape byte is often spelled out, or lost on the way.
std::optional<Replacement> terminal_code(std::string_view text) {
  std::string_view rest = text;
  bool escaped = false;
  for (const std::string_view escape :
       {"\x1b", "\\u001b", "\\u001B", "\\x1b", "\\033", "\\e", "^[", "#033", "\xef\xbf\xbd", "\xe2\x90\x9b"}) {
    escaped = escaped || consume(rest, escape);
  }
  if (!consume(rest, "[")) return std::nullopt;
  const std::size_t end = rest.substr(0, 32).find_first_not_of("0123456789;?");
  if (end == std::string_view::npos || !(escaped ? is_letter(rest[end]) : end > 0 && rest[end] == 'm'))
    return std::nullopt;
  return Replacement{text.size() - rest.size() + end + 1, ""};
}

std::optional<Replacement> html_tag(std::string_view text) {
  const std::size_t end = text.substr(0, 300).find_first_of(">\n");
  if (end == std::string_view::npos || text[end] != '>') return std::nullopt;
  std::string_view name = trimmed(text.substr(1, end - 1), "/");
  name = name.substr(0, name.find_first_of(" /"));
  if (is_one_of(name, {"br", "p", "div", "pre", "li", "tr", "blockquote"})) return Replacement{end + 1, "\n"};
  if (is_one_of(name, {"span", "code", "b", "i", "a", "em", "strong", "td", "font", "wbr", "mark", "u"})) {
    return Replacement{end + 1, ""};
  }
  return std::nullopt;
}

std::optional<Replacement> html_number(std::string_view text) {
  const bool hexadecimal = text.starts_with("&#x");
  if (!text.starts_with("&#")) return std::nullopt;
  unsigned code = 0;
  const char* end = text.data() + text.size();
  const auto [after, error] = std::from_chars(text.data() + 2 + hexadecimal, end, code, hexadecimal ? 16 : 10);
  if (error != std::errc{} || after == end || *after != ';') return std::nullopt;
  return Replacement{static_cast<std::size_t>(after + 1 - text.data()), character(code)};
}

// JSON's and Python's escapes, however often they were applied.
std::optional<Replacement> backslash_escape(std::string_view text, bool in_windows_path) {
  const std::size_t count = text.substr(0, 16).find_first_not_of('\\');
  if (count == std::string_view::npos) return std::nullopt;
  const std::string_view rest = text.substr(count);
  if (rest[0] == '"' || rest[0] == '\'') return Replacement{count + 1, rest.substr(0, 1)};
  if (in_windows_path) return Replacement{count, "\\"};
  if (auto code = terminal_code(text.substr(count - 1))) return Replacement{count - 1 + code->length, ""};
  if (rest[0] == 'n' || rest[0] == 'r') return Replacement{count + 1, "\n"};
  if (rest[0] == 't') return Replacement{count + 1, " "};
  if (rest[0] == '/') return Replacement{count + 1, "/"};
  unsigned code = 0;
  if (rest[0] == 'u' && rest.size() > 4 && std::from_chars(&rest[1], &rest[1] + 4, code, 16).ptr == &rest[1] + 4) {
    return Replacement{count + 5, character(code)};
  }
  return std::nullopt;
}

// In "C:\new\run.py" nothing is an escape.
bool ends_in_windows_path(std::string_view before) {
  before = before.substr(before.size() - std::min<std::size_t>(before.size(), 260));
  before = before.substr(before.rfind('\n') + 1);
  const std::size_t quote = before.rfind('"');
  if (quote != std::string_view::npos && before.substr(0, quote).ends_with("File "))
    return !contains(before.substr(quote), "/");
  const std::string_view word = before.substr(before.find_last_of(" \"") + 1);
  if (contains(word, ".py")) return false;
  return word == "~" || (word.size() == 2 && is_letter(word[0]) && word[1] == ':') || contains(word, "\\");
}

std::optional<Replacement> replacement_at(std::string_view text, std::string_view before) {
  if (text[0] == '\\') return backslash_escape(text, ends_in_windows_path(before));
  if (text[0] == '<') return html_tag(text);
  for (const auto& [spelling, meaning] : kSpellings) {
    if (spelling[0] == text[0] && text.starts_with(spelling)) return Replacement{spelling.size(), meaning};
  }
  return text[0] == '&' ? html_number(text) : terminal_code(text);
}

constexpr auto kMayStartEscape = [] {
  std::array<bool, 256> table{};
  for (const unsigned char first : "\r\x1b\\^#&<[%\xc2\xe2\xef") table[first] = true;  // and NUL
  return table;
}();

// Reads the tag that a launcher put on the line, and removes it if it comes first.
bool read_writer(Passage::Line& line) {
  struct Tag {
    std::string_view opening, closing;
    bool is_rank;
  };
  static constexpr Tag kTags[]{{"[rank", "]", true},   {"[rank ", "]", true},   {"[Rank ", "]", true},
                               {"[rank: ", "]", true}, {"[default", "]", true}, {"[1,", "]<std", true},
                               {" pid=", "", false},   {"", ": ", true}};
  const std::string_view start = trimmed(line.text.substr(0, 160));
  for (const Tag& tag : kTags) {
    const std::size_t at = start.find(tag.opening);
    if (at == std::string_view::npos) continue;
    std::string_view rest = start.substr(at + tag.opening.size());
    const int number = consume_number(rest);
    if (number < 0 || !consume(rest, tag.closing)) continue;
    line.writer = number;
    line.rank = tag.is_rank ? number : -1;
    if (at == 0 && tag.closing != "]<std") {
      consume(rest, ":");
      line.text.remove_prefix(rest.data() - line.text.data());
    }
    return true;
  }
  return false;
}

}  // namespace

Passage::Passage(std::string_view raw) {
  unescape(raw);
  split();
}

void Passage::unescape(std::string_view raw) {
  text_.resize(raw.size());
  origins_.resize(raw.size() + 1, static_cast<std::uint32_t>(raw.size()));
  std::size_t length = 0;
  for (std::size_t at = 0; at < raw.size();) {
    const auto add = [&](char letter) {
      origins_[length] = static_cast<std::uint32_t>(at);
      text_[length++] = letter;
    };
    if (kMayStartEscape[static_cast<unsigned char>(raw[at])]) {
      if (const std::optional<Replacement> found = replacement_at(raw.substr(at), {text_.data(), length})) {
        std::ranges::for_each(found->text, add);
        at += found->length;
        continue;
      }
    }
    add(raw[at]);
    ++at;
  }
  text_.resize(length);
}

void Passage::split() {
  Line line;  // one without a tag continues the line before it
  for (std::string_view rest = text_; !rest.empty();) {
    line.text = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.text.size() + 1, rest.size()));
    if (line.text.starts_with(R"(","stream":")")) continue;  // Docker's log files wrap each line in JSON
    consume(line.text, R"({"log":")");
    read_writer(line);
    if (!trimmed(line.text, " \t\",").empty()) lines_.push_back(line);
  }
}

std::string_view without_shared_prefix(std::string_view line, std::string_view lead) {
  std::size_t shared = 0;
  bool marked = false;  // digits and spaces alone may be a figure
  for (std::size_t at = 0; at < std::min(line.size(), lead.size()); ++at) {
    if (line[at] != lead[at] && !(is_digit(line[at]) && is_digit(lead[at]))) break;
    marked = marked || !(is_digit(line[at]) || line[at] == ' ' || line[at] == '.');
    if (marked && contains(" \t]|>:", line.substr(at, 1))) shared = at + 1;
  }
  return line.substr(shared);
}

}  // namespace oomless::oomlog

#include "oomlog/progress.h"

#include <algorithm>
#include <string>

#include "base/strings.h"
#include "trace/stack_hints.h"

namespace oomless::oomlog {
namespace {

constexpr std::size_t kMostLines = 600, kLongestLine = 400;

// The number after one of the words, as in "step 12", "Iter: [12/500]" or "'global_step': 12".
int number_after(std::string_view line, std::initializer_list<std::string_view> words, int* total = nullptr) {
  for (const std::string_view word : words) {
    for (std::size_t at = line.find(word); at != std::string_view::npos; at = line.find(word, at + 1)) {
      if (at > 0 && (is_letter(line[at - 1]) || line[at - 1] == '_' || line[at - 1] == '-' || line[at - 1] == '/'))
        continue;
      std::string_view rest = line.substr(at + word.size());
      rest.remove_prefix(std::min(rest.find_first_not_of(" :=#[('\""), rest.size()));
      int number = consume_number(rest);
      if (number >= 0 && number < 1000 && rest.size() >= 4 && rest[0] == ',' && is_digit(rest[1]) &&
          is_digit(rest[2]) && is_digit(rest[3])) {
        rest.remove_prefix(1);
        number = number * 1000 + std::clamp(consume_number(rest), 0, 999);
      }
      if (number < 0 || rest.starts_with('.')) continue;
      if (total && consume(rest, "/")) *total = std::max(consume_number(rest), 0);
      return number;
    }
  }
  return -1;
}

// "640/1200" before `end`, as tqdm prints it before its times and the ImageNet example before a bracket.
bool read_fraction(std::string_view line, std::size_t end, Progress& progress) {
  const std::size_t start = line.substr(0, end).find_last_not_of("0123456789/") + 1;
  std::string_view text = line.substr(start, end - start);
  const int done = consume_number(text);
  if (done < 0 || !consume(text, "/")) return false;
  progress.done = done;
  progress.total = std::max(consume_number(text), 0);
  return progress.total >= done;
}

bool read_bar(std::string_view line, Progress& progress) {
  for (std::size_t at = line.rfind(" ["); at != std::string_view::npos && at > 0; at = line.rfind(" [", at - 1)) {
    const std::string_view times = line.substr(at + 2, 6);
    if (times.size() < 4 || !is_digit(times[0]) || !contains(times, ":")) continue;
    if (read_fraction(line, at, progress)) return true;
    // Without a length: "640it [00:12, 53.10it/s]"
    if (!line.substr(0, at).ends_with("it")) continue;
    std::string_view count = line.substr(line.substr(0, at - 2).find_last_not_of("0123456789") + 1);
    if ((progress.done = consume_number(count)) >= 0) return true;
  }
  return false;
}

bool read_step(std::string_view line, Progress& progress) {
  if (!contains_any(line, {"loss", "lr", "acc", "/"})) return false;
  int total = 0;
  progress.done = number_after(line, {"global_step", "step", "iteration", "iter", "batch"}, &total);
  progress.total = total;
  if (progress.done >= 0) return total > 0 || contains_any(line, {"loss", "lr", "acc"});
  const std::size_t bracket = line.find("][");
  return bracket != std::string_view::npos && contains(line, "loss") &&
         read_fraction(line, std::min(line.find(']', bracket + 1), line.size()), progress);
}

std::optional<Progress> read_line(std::string_view text) {
  std::string line(text.substr(text.size() - std::min(text.size(), kLongestLine)));
  for (char& letter : line) letter = is_letter(letter) ? static_cast<char>(letter | 0x20) : letter;
  Progress progress;
  const bool is_bar = read_bar(line, progress);
  progress.epoch = number_after(line, {"epoch"});
  if (!is_bar && !read_step(line, progress)) {
    if (progress.epoch < 2 || !contains(line, "loss") || contains(line, "epochs")) return std::nullopt;
    progress.done = progress.total = 0;
  }
  // What stands before the figures says what is counted.
  std::string label = line.substr(0, std::min({line.find('%'), line.find('|'), line.find("loss"), line.find('/')}));
  if (contains_any(label, {"loading", "fetching", "download", "tokeniz", "resolving", "generating train", "caching",
                           "map:", "map ("}) ||
      contains(line, "examples/s") || contains(line, "b/s"))
    return std::nullopt;
  for (char& letter : label) letter = is_letter(letter) ? letter : '_';
  progress.in_validation =
      trace::names_validation(label) || contains_any(label, {"validating", "evaluating", "testing", "sanity_check"});
  return progress;
}

}  // namespace

std::optional<Progress> progress_before(const std::vector<Passage::Line>& lines, std::size_t message,
                                        std::size_t first) {
  for (std::size_t at = message + 1; at-- > first && message - at < kMostLines;) {
    // A bar has no newline, so the message may follow it on one line. Source lines of the traceback are indented.
    const std::string_view line = lines[at].text.substr(0, lines[at].text.find("Error"));
    if (line.starts_with("    ") && !contains(line, "%|")) continue;
    if (const std::optional<Progress> progress = read_line(line)) return progress;
  }
  return std::nullopt;
}

}  // namespace oomless::oomlog

#include "plan/targets.h"

#include <charconv>
#include <sstream>

namespace oomless::plan {
namespace {

std::vector<std::string> choices_in(std::string_view text) {
  std::vector<std::string> choices;
  if (const std::size_t dots = text.find(".."); dots != std::string_view::npos) {
    unsigned short first = 1, last = 0;
    std::from_chars(text.data(), text.data() + dots, first);
    std::from_chars(text.data() + dots + 2, text.data() + text.size(), last);
    for (int number = first; number <= last; ++number) choices.push_back(std::to_string(number));
    return choices;
  }
  std::istringstream list{std::string(text)};
  for (std::string choice; std::getline(list, choice, ',');) choices.push_back(choice);
  return choices;
}

}  // namespace

std::vector<std::string> modules_of(std::string_view target) {
  const std::size_t open = target.find('{'), close = target.find('}', open);
  if (close == std::string_view::npos) return {std::string(target)};
  std::vector<std::string> modules;
  const std::vector<std::string> ends = modules_of(target.substr(close + 1));
  for (const std::string& choice : choices_in(target.substr(open + 1, close - open - 1))) {
    for (const std::string& end : ends) modules.emplace_back(target.substr(0, open)).append(choice).append(end);
  }
  return modules;
}

}  // namespace oomless::plan

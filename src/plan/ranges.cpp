#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "plan/plan.h"

namespace oomless::plan {
namespace {

// A longer plan does not fit a report.
constexpr std::size_t kMostEntriesByKind = 12;

// A target, split around one of its parts that is a number.
struct Numbered {
  std::string before, after;
  int number = 0;
};

// `place` counts parts from the end, so that the innermost lists are joined first.
std::optional<Numbered> split(const std::string& target, int place) {
  std::size_t end = target.size(), begin = end;
  for (int part = 0; begin > 0; --begin) {
    const bool in_range = target.compare(begin - 1, 2, "..") == 0 || (begin > 1 && target[begin - 2] == '.');
    if (target[begin - 1] != '.' || in_range) continue;
    if (part++ == place) break;
    end = begin - 1;
  }
  int number = 0;
  std::from_chars(target.data() + begin, target.data() + end, number);
  if (begin == 0 || target.compare(begin, end - begin, std::to_string(number)) != 0) return std::nullopt;
  return Numbered{target.substr(0, begin), target.substr(end), number};
}

// "{0..3}", "{0,2,5}" or "{0,{2..9}}"
std::string braces_for(const std::set<int>& numbers) {
  constexpr int kShortestInnerRange = 4;
  std::vector<std::string> items;
  for (auto next = numbers.begin(); next != numbers.end();) {
    const int first = *next;
    int count = 0;
    while (next != numbers.end() && *next == first + count) ++next, ++count;
    if (count >= kShortestInnerRange || (count > 1 && std::cmp_equal(count, numbers.size()))) {
      items.push_back(fmt::format("{{{}..{}}}", first, first + count - 1));
    } else {
      for (int number = first; number < first + count; ++number) items.push_back(std::to_string(number));
    }
  }
  return items.size() == 1 ? items[0] : fmt::format("{{{}}}", fmt::join(items, ","));
}

using Group = std::vector<const Fix*>;

// One fix for each group, in the order of their first members. `key_of` gives nothing for a fix that stays alone.
template <typename KeyOf, typename Join>
std::vector<Fix> join_groups(const std::vector<Fix>& fixes, KeyOf key_of, Join join) {
  std::vector<Group> groups;
  std::map<std::tuple<std::string, std::string, decltype(Fix::options)>, std::size_t> numbers;
  for (const Fix& fix : fixes) {
    const std::optional<Fix> key = key_of(fix);
    const std::size_t number =
        key ? numbers.emplace(std::tuple(key->id, key->target, key->options), groups.size()).first->second
            : groups.size();
    groups.resize(std::max(groups.size(), number + 1));
    groups[number].push_back(&fix);
  }
  std::vector<Fix> result;
  for (const Group& group : groups) {
    Fix& fix = result.emplace_back(*group[0]);
    for (const Fix* other : std::span(group).subspan(1)) fix.saves += other->saves;
    if (group.size() > 1) join(fix, group);
  }
  return result;
}

std::vector<Fix> join_at(const std::vector<Fix>& fixes, int place) {
  const auto key_of = [&](Fix fix) -> std::optional<Fix> {
    const std::optional<Numbered> parts = split(fix.target, place);
    if (!parts) return std::nullopt;
    fix.target = parts->before + "{}" + parts->after;
    return fix;
  };
  return join_groups(fixes, key_of, [&](Fix& fix, const Group& group) {
    Numbered parts;
    std::set<int> numbers;
    for (const Fix* one : group) numbers.insert((parts = split(one->target, place).value_or(parts)).number);
    fix.target = parts.before + braces_for(numbers) + parts.after;
  });
}

// "UNet.{down,up}.{0..1}.ff" has four.
std::vector<std::string> parts_of(std::string_view target) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (const char letter : target) {
    depth += static_cast<int>(letter == '{') - static_cast<int>(letter == '}');
    if (letter == '.' && depth == 0) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

// What they all begin and end with, around a list of the rest.
std::string join_all(const std::vector<std::vector<std::string>>& targets) {
  const std::vector<std::string>& first = targets[0];
  auto before = std::ssize(first), after = before, shortest = before;
  for (const std::vector<std::string>& target : targets) {
    before = std::min(before, std::ranges::mismatch(first, target).in1 - first.begin());
    after = std::min(
        after, std::mismatch(first.rbegin(), first.rend(), target.rbegin(), target.rend()).first - first.rbegin());
    shortest = std::min(shortest, std::ssize(target));
  }
  before = std::min(before, shortest - 1);
  after = std::min(after, shortest - 1 - before);
  std::vector<std::string> middles;
  middles.reserve(targets.size());
  for (const std::vector<std::string>& target : targets)
    middles.push_back(fmt::to_string(fmt::join(target.begin() + before, target.end() - after, ".")));
  std::vector<std::string> parts(first.begin(), first.begin() + before);
  parts.push_back(fmt::format("{{{}}}", fmt::join(middles, ",")));
  parts.insert(parts.end(), first.end() - after, first.end());
  return fmt::to_string(fmt::join(parts, "."));
}

// The same kind of module, or of run, in several places of one model; or any kinds.
std::vector<Fix> join_paths(const std::vector<Fix>& fixes, bool across_kinds) {
  const auto key_of = [&](Fix fix) -> std::optional<Fix> {
    const std::vector<std::string> parts = parts_of(fix.target);
    if (parts.size() < 2) return std::nullopt;
    fix.target = across_kinds || fix.options.contains("type") ? parts.front() : parts.front() + "." + parts.back();
    if (across_kinds && fix.options.contains("type")) fix.options["type"] = std::string();
    return fix;
  };
  return join_groups(fixes, key_of, [](Fix& fix, const Group& group) {
    std::vector<std::vector<std::string>> targets;
    std::set<std::string> types;
    for (const Fix* one : group) {
      targets.push_back(parts_of(one->target));
      if (one->options.contains("type")) types.insert(std::get<std::string>(one->options.at("type")));
    }
    fix.target = join_all(targets);
    if (!types.empty()) fix.options["type"] = fmt::to_string(fmt::join(types, " or "));
  });
}

}  // namespace

std::vector<Fix> join_ranges(std::vector<Fix> fixes) {
  std::ptrdiff_t places = 0;
  for (const Fix& fix : fixes) places = std::max(places, std::ranges::count(fix.target, '.'));
  for (int place = 0; place < places; ++place) fixes = join_at(fixes, place);
  fixes = join_paths(fixes, false);
  return fixes.size() > kMostEntriesByKind ? join_paths(fixes, true) : fixes;
}

}  // namespace oomless::plan

// The plan file. docs/fixes.md describes it; contract.h says what may be in it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/units.h"

namespace oomless::plan {

enum class FixClass : std::uint8_t { exact, rounding };
constexpr std::string_view name(FixClass kind) { return kind == FixClass::exact ? "exact" : "rounding"; }

// The target of a fix that is not tied to a module.
constexpr std::string_view kEverywhere = "*";

// Integers by name are, for example, the dimension to slice in each argument.
using Dimensions = std::map<std::string, std::int64_t>;
using Option = std::variant<bool, std::int64_t, double, std::string, Dimensions>;
// From JSON and to it. The first gives nothing for a value that no option can have.
std::optional<Option> option_of(std::string_view json);
std::string option_text(const Option& option);

struct Fix {
  std::string id;
  std::string target{kEverywhere};  // a module's name; "blocks.{0..11}" stands for twelve
  Bytes saves = 0;
  std::map<std::string, Option> options;

  bool operator==(const Fix&) const = default;
  [[nodiscard]] FixClass kind() const;
};

struct Plan {
  std::string command, card;  // what it was made for
  std::vector<Fix> fixes;
  Bytes host_peak = 0, host_pinned = 0;  // of one node, in the run that confirmed it; 0 if not known

  [[nodiscard]] bool exact() const;
};

// Both throw UserError, naming what is wrong.
Plan parse_plan(std::string_view text);
Plan read_plan(const std::filesystem::path& path);
// One line a fix.
std::string plan_text(const Plan& plan);

// Joins fixes that differ only by consecutive numbers in their targets, and adds up their savings.
std::vector<Fix> join_ranges(std::vector<Fix> fixes);

}  // namespace oomless::plan

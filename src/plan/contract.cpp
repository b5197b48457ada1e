#include "plan/contract.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace oomless::plan {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kContract =
#include "embedded/contract.json.inc"
    ;

OptionDefinition option_from(const Json& json) {
  OptionDefinition option{.type = json.at("type"), .required = json.value("required", false)};
  if (json.contains("min")) option.min = json["min"].get<double>();
  if (json.contains("max")) option.max = json["max"].get<double>();
  if (json.contains("default")) option.fallback = option_of(json["default"].dump());
  if (json.contains("scaled_down")) option.scaled_down = option_of(json["scaled_down"].dump());
  return option;
}

FixDefinition fix_from(const Json& json, const Json& module_options) {
  const std::string target = json.at("target");
  FixDefinition fix{.kind = json.at("class") == "exact" ? FixClass::exact : FixClass::rounding,
                    .target = target == "module" ? TargetKind::module
                              : target == "file" ? TargetKind::file
                                                 : TargetKind::everywhere};
  Json options = json.value("options", Json::object());
  if (fix.target == TargetKind::module) options.update(module_options);
  for (const auto& [name, option] : options.items()) fix.options[name] = option_from(option);
  const Json constants = json.value("constants", Json::object());
  for (const auto& [name, value] : constants.items()) fix.constants[name] = value;
  return fix;
}

bool is_allowed(const OptionDefinition& definition, const Option& value) {
  const auto is_in_range = [&](double number) {
    return number >= definition.min.value_or(number) && number <= definition.max.value_or(number);
  };
  if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    return (definition.type == "integer" || definition.type == "number") && is_in_range(static_cast<double>(*integer));
  }
  if (const auto* number = std::get_if<double>(&value)) return definition.type == "number" && is_in_range(*number);
  if (const auto* dimensions = std::get_if<Dimensions>(&value)) {
    return definition.type == "dimensions" && !(definition.required && dimensions->empty());
  }
  return definition.type == (std::holds_alternative<bool>(value) ? "flag" : "text");
}

}  // namespace

const std::map<std::string, FixDefinition, std::less<>>& contract() {
  static const auto fixes = [] {
    const Json json = Json::parse(kContract);
    std::map<std::string, FixDefinition, std::less<>> result;
    for (const auto& [id, fix] : json.at("fixes").items()) result[id] = fix_from(fix, json.at("module_options"));
    return result;
  }();
  return fixes;
}

const FixDefinition& definition_of(std::string_view id) {
  const auto found = contract().find(id);
  if (found == contract().end()) throw UserError(fmt::format("this oomless has no fix called \"{}\"", id));
  return found->second;
}

std::int64_t integer_of(std::string_view id, std::string_view name) {
  const FixDefinition& fix = definition_of(id);
  if (const auto constant = fix.constants.find(name); constant != fix.constants.end()) return constant->second;
  return std::get<std::int64_t>(fix.options.at(std::string(name)).fallback.value_or(Option()));
}

FixClass Fix::kind() const { return definition_of(id).kind; }

void validate(const Fix& fix) {
  const auto& known = definition_of(fix.id).options;
  for (const auto& [name, value] : fix.options) {
    const auto option = known.find(name);
    if (option == known.end()) {
      std::vector<std::string_view> names;
      names.reserve(known.size());
      for (const auto& entry : known) names.push_back(entry.first);
      throw UserError(fmt::format("{} has no option \"{}\"; it has {}", fix.id, name,
                                  names.empty() ? "none" : fmt::format("{}", fmt::join(names, ", "))));
    }
    if (!is_allowed(option->second, value)) {
      throw UserError(fmt::format("the option \"{}\" of {} cannot be {}", name, fix.id, option_text(value)));
    }
  }
  for (const auto& [name, option] : known) {
    if (option.required && !fix.options.contains(name)) {
      throw UserError(fmt::format("{} needs the option \"{}\"", fix.id, name));
    }
  }
}

Plan scaled_down(Plan plan) {
  for (Fix& fix : plan.fixes) {
    for (const auto& [name, option] : definition_of(fix.id).options) {
      if (option.scaled_down) fix.options[name] = *option.scaled_down;
    }
  }
  return plan;
}

}  // namespace oomless::plan

// Offers to slice a module's call. plan/slicing finds the dimensions that allow it.
#include <fmt/format.h>

#include "plan/registry.h"
#include "plan/slicing/slicing.h"

namespace oomless::plan::fixes::slice_call {
namespace {

std::optional<std::string> audit(const Fix& fix, const trace::Process& without, const trace::Process& with) {
  if (!slicing::changed_a_constant(fix.target, without, with)) return std::nullopt;
  return "it computes with the size of the sliced dimension";
}

std::string describe(const Fix& fix) {
  std::string text;
  for (const auto& [name, dim] : std::get<Dimensions>(fix.options.at("inputs"))) {
    text += fmt::format("{}dimension {} of argument {}", text.empty() ? "" : ", ", dim, name);
  }
  return text;
}

}  // namespace

Planning planning() {
  return {.candidates = [](const Survey& survey) { return slicing::sliced_calls(survey.subject); },
          .audit = audit,
          .describe = describe};
}

}  // namespace oomless::plan::fixes::slice_call

// Offers to compute hand-written attention by blocks of rows. plan/slicing finds it.
#include "plan/registry.h"
#include "plan/slicing/slicing.h"

namespace oomless::plan::fixes::attention_rows {
namespace {

std::string describe(const Fix& fix) {
  return std::get<bool>(fix.options.at("fuse")) ? "attention, by a fused kernel" : "attention, by query rows";
}

}  // namespace

Planning planning() {
  return {.candidates = [](const Survey& survey) { return slicing::attention_by_rows(survey.subject); },
          .describe = describe};
}

}  // namespace oomless::plan::fixes::attention_rows

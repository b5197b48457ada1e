#include "plan/registry.h"

#include <algorithm>

#include "plan/contract.h"

namespace oomless::plan {

namespace fixes {
#define FIX(id)        \
  namespace id {       \
  Planning planning(); \
  }
#include "fixes.def"
#undef FIX
}  // namespace fixes

const std::map<std::string_view, Planning>& registry() {
  static const std::map<std::string_view, Planning> all{
#define FIX(id) {#id, fixes::id::planning()},
#include "fixes.def"
#undef FIX
  };
  return all;
}

Candidates all_candidates(const Survey& survey, bool exact_only) {
  Candidates all;
  for (const auto& [id, planning] : registry()) {
    if (!planning.candidates || (exact_only && definition_of(id).kind != FixClass::exact)) continue;
    std::ranges::move(planning.candidates(survey), std::back_inserter(all));
  }
  return all;
}

}  // namespace oomless::plan

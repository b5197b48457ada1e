// Offers to stop autocast from keeping a half-precision copy of every weight.
#include <algorithm>

#include "plan/registry.h"

namespace oomless::plan::fixes::autocast_cache_off {
namespace {

// Each use of a weight then has a copy of its own, which could cost more than it saves.
Candidates candidates_in(const Survey& survey) {
  const trace::Process& process = survey.process;
  bool any = false;
  for (const BlockFacts& facts : survey.blocks) {
    if (!facts.cached_cast) continue;
    any = true;
    const auto is_use = [&](Id op) {
      return !survey.is_view(op) && process.ops[op].forward == kNone && process.ops[op].grad_enabled;
    };
    if (std::ranges::count_if(facts.users, is_use) > 1) return {};
  }
  if (!any) return {};
  return {{.fix = {.id = "autocast_cache_off"}, .effect = {.ends_autocast_cache = true}}};
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::autocast_cache_off

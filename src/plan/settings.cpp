// Offers the fixes that cost next to nothing: DDP's bucket views, autocast's cache, and where checkpoints land.
#include <algorithm>

#include "base/text.h"
#include "plan/sources.h"

namespace oomless::plan {
namespace {

using trace::Phase;
using trace::Role;

bool is_view(const trace::Process& process, Id op) { return process.operators[process.ops[op].op].view; }

// Loading to the host changes nothing for a tensor that is only copied, or that becomes the optimizer's state.
bool may_stay_on_host(const Survey& survey, Id block) {
  const trace::Process& process = survey.process;
  if (process.blocks[block].role == Role::optimizer) return true;
  const auto only_copies = [&](Id op) {
    const std::string& name = process.operators[process.ops[op].op].name;
    return survey.phase_of(op) == Phase::load || is_view(process, op) || name == "aten::copy_";
  };
  return process.blocks[block].role != Role::weights && std::ranges::all_of(survey.blocks[block].users, only_copies);
}

}  // namespace

Candidates bucket_candidates(const Survey& survey) {
  const trace::Process& process = survey.process;
  if (!uses_ddp(process)) return {};
  Candidate candidate{.fix = {.id = "gradients_in_buckets"}};
  for (Id block = 0; block < process.blocks.size(); ++block) {
    const trace::Block& gradient = process.blocks[block];
    if (gradient.role != Role::gradients || gradient.op == kNone) continue;
    candidate.effect.absent.push_back({block, survey.ops[gradient.op + 1].end, kNone});
  }
  return {candidate};
}

// With the cache, the gradients of a weight's several uses are summed in half precision. Without it they are not.
Candidates autocast_candidates(const Survey& survey) {
  const trace::Process& process = survey.process;
  bool any = false;
  for (const BlockFacts& facts : survey.blocks) {
    if (!facts.cached_cast) continue;
    any = true;
    const auto is_use = [&](Id op) {
      return !is_view(process, op) && process.ops[op].forward == kNone && process.ops[op].grad_enabled;
    };
    if (std::ranges::count_if(facts.users, is_use) > 1) return {};
  }
  if (!any) return {};
  return {{.fix = {.id = "autocast_cache_off"}, .effect = {.ends_autocast_cache = true}}};
}

Candidates load_candidates(const Survey& survey) {
  const trace::Process& process = survey.process;
  struct Site {
    Effect effect;
    bool safe = true;
  };
  std::map<std::pair<std::string, std::string>, Site> sites;  // by file and function
  for (Id id = 0; id < process.blocks.size(); ++id) {
    const trace::Block& block = process.blocks[id];
    if (survey.blocks[id].bytes == 0 || block.frame == kNone || process.events[block.allocated].phase != Phase::load) {
      continue;
    }
    const trace::Frame& frame = process.frames[block.frame];
    Site& site = sites[{std::string(base_name(frame.file)), frame.function}];
    site.safe = site.safe && may_stay_on_host(survey, id);
    if (block.role != Role::optimizer) site.effect.resized.push_back({id, 0});
    site.effect.host_bytes += survey.blocks[id].bytes;
  }
  Candidates candidates;
  for (auto& [place, site] : sites) {
    const Fix fix{.id = "load_to_host", .target = place.first, .options = {{"function", place.second}}};
    if (site.safe) candidates.push_back({fix, std::move(site.effect)});
  }
  return candidates;
}

}  // namespace oomless::plan

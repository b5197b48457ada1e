// Offers to load checkpoints into host memory.
#include <algorithm>

#include "base/strings.h"
#include "base/text.h"
#include "plan/contract.h"
#include "plan/registry.h"

namespace oomless::plan::fixes::load_to_host {
namespace {

using trace::Phase;
using trace::Role;

// Host memory is quick enough for a tensor that is only copied, or that becomes the optimizer's state.
bool may_stay_on_host(const Survey& survey, Id block) {
  const trace::Process& process = survey.process;
  if (process.blocks[block].role == Role::optimizer) return true;
  const auto only_copies = [&](Id op) {
    const std::string& name = process.operators[process.ops[op].op].name;
    return survey.phase_of(op) == Phase::load || survey.is_view(op) ||
           is_one_of(name, {"aten::copy_", "aten::_to_copy", "aten::clone"});
  };
  return process.blocks[block].role != Role::weights && std::ranges::all_of(survey.blocks[block].users, only_copies);
}

Candidates candidates_in(const Survey& survey) {
  const trace::Process& process = survey.process;
  const Bytes smallest = integer_of("load_to_host", "min_bytes");
  struct Site {
    Effect effect;
    bool safe = true;
  };
  std::map<std::pair<std::string, std::string>, Site> sites;  // by file and function
  for (Id id = 0; id < process.blocks.size(); ++id) {
    const trace::Block& block = process.blocks[id];
    if (survey.blocks[id].bytes < smallest || block.frame == kNone ||
        process.events[block.allocated].phase != Phase::load) {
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
    if (site.safe) candidates.push_back({.fix = fix, .effect = std::move(site.effect), .offloads_loads = true});
  }
  return candidates;
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::load_to_host

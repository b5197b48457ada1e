// Offers to keep copies that the script makes outside any module, and holds on to, in host memory.
#include <algorithm>
#include <set>

#include "base/strings.h"
#include "base/text.h"
#include "plan/contract.h"
#include "plan/registry.h"
#include "plan/search/optimizer_steps.h"

namespace oomless::plan::fixes::offload_tensors {
namespace {

using trace::Phase;

constexpr Bytes kLeastShareOfBudget = 50;

// By one of the functions that offload_tensors.py watches.
bool is_made_by_copying(const Survey& survey, const trace::Block& block) {
  const bool is_plain = block.role == trace::Role::other || block.role == trace::Role::optimizer;
  if (block.op == kNone || block.frame == kNone || !is_plain) return false;
  const trace::Op& op = survey.process.ops[block.op];
  const bool is_optimizers_own = block.role == trace::Role::optimizer && !is_made_by_the_script(survey, block);
  return op.call == kNone && op.forward == kNone && !is_optimizers_own &&
         is_one_of(survey.process.operators[op.op].name, {"aten::_to_copy", "aten::cat", "aten::clone",
                                                          "aten::zeros_like", "aten::ones_like", "aten::empty_like"});
}

// The tensors of one line.
struct Site {
  Effect effect;
  std::map<Id, Bytes> changes;  // by event
  bool feeds_a_module = false;  // which would read host memory many times over
};

void add(Site& site, const Survey& survey, Id block) {
  const BlockFacts& facts = survey.blocks[block];
  const trace::Block& made = survey.process.blocks[block];
  // A step takes its state back to the card, unless another fix offloads it.
  const bool is_state = made.role == trace::Role::optimizer;
  site.effect.absent.push_back({block, survey.ops[made.op].end, is_state ? first_step_with(survey, block) : kNone});
  site.changes[made.allocated] += facts.bytes;
  site.changes[facts.freed + 1] -= facts.bytes;
  for (const Id user : facts.users) {
    if (survey.is_view(user) || is_state) continue;
    site.feeds_a_module = site.feeds_a_module || survey.process.ops[user].call != kNone;
    if (survey.phase_of(user) != Phase::setup)
      site.effect.seconds += transfer_seconds(facts.bytes, survey.subject.card);
  }
}

Candidates candidates_in(const Survey& survey) {
  const trace::Process& process = survey.process;
  const Bytes smallest = integer_of("offload_tensors", "min_bytes");
  std::map<std::pair<std::string, std::string>, Site> sites;  // by file and text
  for (Id id = 0; id < process.blocks.size(); ++id) {
    const trace::Block& block = process.blocks[id];
    if (survey.blocks[id].bytes < smallest || !is_made_by_copying(survey, block)) continue;
    const trace::Frame& frame = process.frames[block.frame];
    if (!frame.source.empty()) add(sites[{std::string(base_name(frame.file)), frame.source}], survey, id);
  }
  Candidates candidates;
  for (auto& [line, site] : sites) {
    Bytes level = 0;
    for (const auto& [event, bytes] : site.changes)
      site.effect.host_bytes = std::max(site.effect.host_bytes, level += bytes);
    if (site.feeds_a_module || site.effect.host_bytes <= survey.subject.budget / kLeastShareOfBudget) continue;
    const Fix fix{.id = "offload_tensors", .target = line.first, .options = {{"code", line.second}}};
    candidates.push_back({.fix = fix, .effect = std::move(site.effect)});
  }
  return candidates;
}

}  // namespace

Planning planning() { return {.candidates = candidates_in, .copies_in = {trace::Phase::setup}}; }

}  // namespace oomless::plan::fixes::offload_tensors

#include "plan/search/holdings.h"

#include <bit>
#include <utility>

#include "plan/contract.h"

namespace oomless::plan {
namespace {

using trace::Phase;
using trace::Process;
using trace::Role;

// Every module down to this depth is a target, and below it the parts of one that is large.
constexpr int kShallowDepth = 2;
constexpr Bytes kBudgetPerStaying = 24;
constexpr std::size_t kWeightsPerStaying = 20;

std::vector<bool> trained_blocks(const Survey& survey) {
  const Process& process = survey.process;
  std::vector<bool> trained(process.blocks.size());
  for (Id id = 0; id < process.ops.size(); ++id) {
    const trace::Op& op = process.ops[id];
    const bool is_stepped = survey.phase_of(id) == Phase::optimizer;
    if (!is_stepped && (!op.grad_enabled || op.call == kNone)) continue;
    for_each_input(op, [&](const trace::Tensor& tensor, std::size_t) {
      if (tensor.requires_grad) trained[tensor.block] = true;
    });
  }
  return trained;
}

// For each module, the innermost target around it.
std::vector<Id> innermost_targets(const Survey& survey) {
  const Process& process = survey.process;
  std::vector<Bytes> bytes(process.modules.size());
  for (Id id = 0; id < process.blocks.size(); ++id) {
    if (process.blocks[id].role != Role::weights) continue;
    for (Id module = process.blocks[id].module; module != kNone; module = process.modules[module].parent)
      bytes[module] += survey.blocks[id].bytes;
  }
  std::vector<Id> targets;
  for (Id module = 0; module < process.modules.size(); ++module) {
    std::vector<Id> path;  // outermost last
    for (Id one = module; one != kNone; one = process.modules[one].parent) path.push_back(one);
    const auto is_large = [&](Id one) { return bytes[one] > survey.subject.budget / kLargeShareOfBudget; };
    for (int depth = 0; path.size() > 1 && (depth < kShallowDepth || is_large(path.back())); ++depth) path.pop_back();
    targets.push_back(path.back());
  }
  return targets;
}

}  // namespace

std::map<Id, Holding> holdings_of(const Survey& survey) {
  const Process& process = survey.process;
  const std::vector<bool> trained = trained_blocks(survey);
  const std::vector<Id> targets = innermost_targets(survey);
  const Bytes smallest = integer_of("offload_module", "min_bytes");
  std::map<Id, Holding> holdings;
  for (Id id = 0; id < process.blocks.size(); ++id) {
    const trace::Block& block = process.blocks[id];
    const bool is_gradient = block.role == Role::gradients && survey.last_op_for(id) != kNone;
    if ((block.role != Role::weights && !is_gradient) || block.module == kNone) continue;
    for (Id module = targets[block.module]; module != kNone; module = process.modules[module].parent) {
      Holding& holding = holdings[module];
      holding.any_trained = holding.any_trained || trained[id];
      if (survey.blocks[id].bytes < smallest) continue;
      (is_gradient ? holding.gradients : trained[id] ? holding.trained : holding.frozen).push_back(id);
      holding.deepest.insert(targets[block.module]);
    }
  }
  return holdings;
}

Bytes bytes_of(const Survey& survey, const std::vector<Id>& blocks) {
  Bytes bytes = 0;
  for (const Id block : blocks) bytes += survey.blocks[block].bytes;
  return bytes;
}

Bytes smallest_worth_copying(const Survey& survey, const Holding& holding) {
  std::map<Bytes, std::pair<std::size_t, Bytes>> classes;  // how many and how much, by the power of two above them
  for (const auto& [blocks, copies] : {std::pair(&holding.frozen, 1), std::pair(&holding.trained, 2)}) {
    for (const Id block : *blocks) {
      const Bytes bytes = survey.blocks[block].bytes;
      auto& [count, held] = classes[static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(bytes) + 1))];
      ++count;
      held += copies * bytes;
    }
  }
  std::size_t spared = 0;
  Bytes smallest = 0, room = survey.subject.budget / kBudgetPerStaying;
  for (const auto& [bound, members] : classes) {
    if ((room -= members.second) < 0) break;
    spared += members.first;
    smallest = bound;
  }
  const bool is_large = bytes_of(survey, holding.frozen) + bytes_of(survey, holding.trained) > survey.subject.budget;
  return is_large && spared * kWeightsPerStaying >= holding.frozen.size() + holding.trained.size() ? smallest : 0;
}

}  // namespace oomless::plan

#include "plan/search/survey.h"

#include <algorithm>
#include <map>

namespace oomless::plan {
namespace {

using trace::Phase;
constexpr Bytes kAllocatorRounding = 512;

void append_once(std::vector<Id>& ids, Id id) {
  if (ids.empty() || ids.back() != id) ids.push_back(id);
}

}  // namespace

Survey::Survey(const Subject& subject)
    : subject(subject),
      process(subject.process),
      blocks(process.blocks.size()),
      ops(process.ops.size() + 1),
      calls(process.modules.size()) {
  for (Id call = 0; call < process.calls.size(); ++call) {
    const trace::Call& made = process.calls[call];
    if (made.end != kNone && made.module != kNone) calls[made.module].push_back(call);
  }
  index_ops();
  find_holds();
  find_releases();
  find_cached_casts();
}

void Survey::index_ops() {
  for (Id id = 0; id < process.ops.size(); ++id) {
    const trace::Op& op = process.ops[id];
    ops[id].begin = ops[id].end = op.event;
    const Work work = work_of(process, op, subject.card);
    ops[id + 1].before = {ops[id].before.flops + work.flops, ops[id].before.seconds + work.seconds};
    if (const Phase phase = phase_of(id); phase != Phase::setup && phase != Phase::save && phase != Phase::load) {
      step_work_ = {step_work_.flops + work.flops, step_work_.seconds + work.seconds};
    }
    for_each_input(op, [&](const trace::Tensor& tensor, std::size_t index) {
      append_once(blocks[tensor.block].users, id);
      if (index < 64 && (process.operators[op.op].written >> index & 1) != 0) {
        append_once(blocks[tensor.block].writers, id);
      }
    });
  }
  ops.back().begin = ops.back().end = last_event();
  for (Id id = 0; id < blocks.size(); ++id) {
    const trace::Block& block = process.blocks[id];
    if (block.device != subject.device || block.optional) continue;
    blocks[id].bytes = (block.requested + kAllocatorRounding - 1) / kAllocatorRounding * kAllocatorRounding;
    blocks[id].freed = block.freed == kNone ? last_event() : std::max(block.allocated, block.freed - 1);
    if (block.op == kNone) continue;
    ops[block.op].made.push_back(id);
    ops[block.op].begin = std::min(ops[block.op].begin, block.allocated);
    ops[block.op].end = std::max(ops[block.op].end, block.allocated);
  }
}

void Survey::find_holds() {
  for (Id id = 0; id < process.ops.size(); ++id) {
    const Id forward = process.ops[id].forward;
    if (forward == kNone || forward >= id) continue;
    ops[forward].backward_begin = std::min(ops[forward].backward_begin, ops[id].begin - 1);
    ops[forward].backward_end = ops[id].end;
  }
  // A custom function or a compiled graph runs without gradients. Its node counts as its first operator's, and saves
  // after its last.
  Id function = kNone;
  for (Id id = 0; id < process.ops.size(); ++id) {
    const trace::Op& op = process.ops[id];
    if (op.grad_enabled || ops[id].backward_begin != kNone) function = op.grad_enabled ? kNone : id;
    // Compiled kernels may follow that one.
    const Id returns = std::min(ops[id + 1].begin - 1, op.call == kNone ? kNone : process.calls[op.call].end);
    for (const Id block : op.saved) {
      function == kNone ? add_hold(block, id, ops[id].end) : add_hold(block, function, std::max(ops[id].end, returns));
    }
    // What it keeps in an attribute shows only by its use.
    if (op.forward != kNone && op.forward < id) {
      for_each_input(op, [&](const trace::Tensor& tensor, std::size_t) {
        add_hold(tensor.block, op.forward, ops[op.forward].end);
      });
    }
  }
}

void Survey::add_hold(Id block, Id op, Id saved_at) {
  BlockFacts& facts = blocks[block];
  OpFacts& holder = ops[op];
  const trace::Role role = process.blocks[block].role;
  const bool lives_across = process.blocks[block].allocated <= saved_at && facts.freed >= holder.backward_begin;
  if (facts.bytes == 0 || role == trace::Role::weights || role == trace::Role::gradients || !lives_across) return;
  if (std::ranges::find(holder.held, block) != holder.held.end()) return;
  holder.held.push_back(block);
  facts.holds.push_back({op, saved_at, holder.backward_begin, std::min(holder.backward_end, facts.freed)});
}

// If so, it goes in backward as soon as its last node has run.
bool Survey::only_autograd_keeps(Id block) const {
  const BlockFacts& facts = blocks[block];
  return !facts.holds.empty() && process.blocks[block].freed != kNone &&
         process.events[facts.freed].phase == Phase::backward;
}

// The trace does not show when Python lets go of a saved tensor. The estimate is its last use in forward, or the end
// of the last call that took it.
void Survey::find_releases() {
  for (Id id = 0; id < blocks.size(); ++id) {
    BlockFacts& facts = blocks[id];
    facts.released = facts.freed;
    if (!only_autograd_keeps(id)) continue;
    std::ranges::max_element(facts.holds, {}, &Hold::done)->done = facts.freed;
    const Id first_need = std::ranges::min(facts.holds, {}, &Hold::needed).needed;
    const trace::Block& block = process.blocks[id];
    facts.released = block.op == kNone ? block.allocated : ops[block.op].end;
    for (const Hold& hold : facts.holds) {
      if (hold.saved <= first_need) facts.released = std::max(facts.released, hold.saved);
    }
    for (const Id user : facts.users) {
      const bool in_forward = ops[user].end <= first_need && process.ops[user].forward == kNone;
      if (in_forward) facts.released = std::max(facts.released, ops[user].end);
    }
  }
  for (const trace::Call& call : process.calls) {
    if (call.end == kNone || process.events[call.end].phase == Phase::backward) continue;
    const auto extend = [&](const trace::Tensor& tensor) {
      if (tensor.block == kNone) return;
      BlockFacts& facts = blocks[tensor.block];
      facts.released = std::min(std::max(facts.released, call.end), facts.freed);
    };
    for (const trace::CallArgument& argument : call.inputs) std::ranges::for_each(argument.tensors, extend);
    std::ranges::for_each(call.outputs, extend);
  }
  for (BlockFacts& facts : blocks) facts.released_uncached = facts.released;
}

// Autocast's region may go on past the model's call. Its end shows in a cast that nothing else keeps, such as a bias's.
void Survey::find_cached_casts() {
  std::map<Id, std::vector<Id>> casts;  // by outermost call
  for (const trace::Op& op : process.ops) {
    if (op.outputs.empty() || op.outputs[0].block == kNone || op.call == kNone) continue;
    if (process.operators[op.op].name != "aten::_to_copy" || op.arguments.empty() || op.arguments[0].tensors.empty()) {
      continue;
    }
    const trace::Tensor& source = op.arguments[0].tensors[0];
    if (source.block == kNone || !source.requires_grad || process.blocks[source.block].role != trace::Role::weights) {
      continue;
    }
    Id root = op.call;
    while (process.calls[root].parent != kNone) root = process.calls[root].parent;
    BlockFacts& facts = blocks[op.outputs[0].block];
    const Id region_end = process.calls[root].end;
    if (region_end == kNone || facts.freed < region_end) continue;
    facts.cached_cast = true;
    casts[root].push_back(op.outputs[0].block);
    if (facts.holds.empty() && !facts.users.empty()) facts.released_uncached = ops[facts.users.back()].end;
  }
  for (const auto& [root, cached] : casts) {
    Id region_end = process.calls[root].end;
    for (const Id block : cached) {
      if (blocks[block].holds.empty() && process.events[blocks[block].freed].phase != Phase::backward)
        region_end = std::max(region_end, blocks[block].freed);
    }
    for (const Id block : cached)
      blocks[block].released = std::max(blocks[block].released, std::min(region_end, blocks[block].freed));
  }
}

Work Survey::work(Span span) const {
  const Work &first = ops[span.first_op].before, &end = ops[span.end_op].before;
  return {end.flops - first.flops, end.seconds - first.seconds};
}

bool Survey::uses_ddp() const {
  return std::ranges::any_of(process.modules,
                             [](const trace::Module& module) { return module.type == "DistributedDataParallel"; });
}

std::vector<Id> Survey::training_calls(Id module) const {
  std::vector<Id> found;
  if (process.modules[module].name.find_first_of("<{},") != std::string::npos) return found;
  Id busy_until = 0;
  for (const Id id : calls[module]) {
    const trace::Call& call = process.calls[id];
    const bool in_backward = process.events[call.begin].phase == trace::Phase::backward;
    if (!call.grad_enabled || in_backward || call.begin < busy_until) continue;
    found.push_back(id);
    busy_until = call.end;
  }
  return found;
}

bool Survey::saves_enough(Span span) const {
  constexpr Bytes kShareOfBudget = 4000;
  Bytes bytes = 0;
  for (Id op = span.first_op; op < span.end_op; ++op) {
    for (const Id block : ops[op].held) bytes += blocks[block].bytes;
    if (bytes > subject.budget / kShareOfBudget) return true;
  }
  return false;
}

Id Survey::last_op_for(Id block) const {
  const trace::Block& made = process.blocks[block];
  if (made.op != kNone || process.events[made.allocated].phase != Phase::backward) return made.op;
  const auto next = std::ranges::upper_bound(process.ops, made.allocated, {}, &trace::Op::event);
  if (next == process.ops.end()) return kNone;
  const auto is_of_another_node = [&](const trace::Op& op) { return op.forward != next->forward; };
  const auto end = next->forward == kNone ? next + 1 : std::find_if(next, process.ops.end(), is_of_another_node);
  return static_cast<Id>(end - process.ops.begin() - 1);
}

bool Survey::is_within(Id module, Id ancestor) const {
  while (module != kNone && module != ancestor) module = process.modules[module].parent;
  return module != kNone;
}

}  // namespace oomless::plan

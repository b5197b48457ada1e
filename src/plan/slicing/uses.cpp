#include "plan/slicing/uses.h"

#include <algorithm>

#include "plan/slicing/rules.h"

namespace oomless::plan::slicing {

bool writes_to(const trace::Process& process, const trace::Op& op, std::size_t position) {
  if (position >= 64 || (process.operators[op.op].written >> position & 1U) == 0) return false;
  return short_name(process, op).find("batch_norm") == std::string_view::npos || uses_batch_statistics(process, op);
}

bool only_views(const trace::Process& process, const trace::Op& op) {
  const trace::Operator& kind = process.operators[op.op];
  if (kind.view) return true;
  if (kind.written != 0 || op.outputs.empty() || op.arguments.empty() || op.arguments[0].tensors.size() != 1) {
    return false;
  }
  const Id source = op.arguments[0].tensors[0].block;
  return source != kNone && std::ranges::all_of(op.outputs, [&](const auto& output) { return output.block == source; });
}

Uses::Uses(const trace::Process& recorded)
    : process(recorded),
      last_forward_reader(process.blocks.size(), 0),
      writers(process.blocks.size()),
      made(process.ops.size()),
      backward(process.ops.size()) {
  for (Id id = 0; id < process.ops.size(); ++id) {
    const trace::Op& op = process.ops[id];
    if (op.forward != kNone) {
      backward[op.forward].push_back(id);
      differentiates_twice = differentiates_twice || (op.grad_enabled && op.call == kNone && !op.saved.empty());
    }
    for_each_input(op, [&](std::size_t position, const trace::Tensor& tensor) {
      if (tensor.block == kNone) return;
      if (!in_backward(op.event)) last_forward_reader[tensor.block] = id;
      if (writes_to(process, op, position)) writers[tensor.block].push_back(id);
    });
  }
  for (Id id = 0; id < process.blocks.size(); ++id) {
    if (process.blocks[id].op != kNone) made[process.blocks[id].op].push_back(id);
  }
}

std::vector<Id> Uses::backward_of(Span span) const {
  std::vector<Id> ops;
  for (Id id = span.first_op; id < span.end_op; ++id) ops.insert(ops.end(), backward[id].begin(), backward[id].end());
  std::ranges::sort(ops);
  return ops;
}

}  // namespace oomless::plan::slicing

// The dataflow of one process on one card, indexed for planning.
#pragma once

#include <vector>

#include "plan/search/candidate.h"

namespace oomless::plan {

// An operator's autograd node keeps a block.
struct Hold {
  Id op = 0;
  Id saved = 0;             // an event
  Id needed = 0, done = 0;  // events in backward
};

struct BlockFacts {
  Bytes bytes = 0;  // 0 on another card
  Id freed = 0;     // the last event if it never is
  // When forward is done with it. That is `freed`, unless only autograd kept it alive.
  Id released = 0;
  Id released_uncached = 0;        // the same, with autocast's cache off
  bool cached_cast = false;        // of a trained weight
  std::vector<Id> users, writers;  // operators, in order
  std::vector<Hold> holds;
};

struct OpFacts {
  Id begin = 0, end = 0;  // events, its allocations included
  Id backward_begin = kNone, backward_end = kNone;
  std::vector<Id> made, held;  // blocks
  Work before;                 // of all earlier operators
};

class Survey {
 public:
  explicit Survey(const Subject& subject);

  [[nodiscard]] trace::Phase phase_of(Id op) const { return process.events[process.ops[op].event].phase; }
  [[nodiscard]] Work work(Span span) const;
  // Of the steps, without set-up, saving and loading.
  [[nodiscard]] Work step_work() const { return step_work_; }
  [[nodiscard]] Id last_event() const { return static_cast<Id>(process.events.size() - 1); }
  [[nodiscard]] bool uses_ddp() const;
  // The calls of a module that build an autograd graph in a forward pass. Empty for a wrapper such as DDP.
  [[nodiscard]] std::vector<Id> training_calls(Id module) const;
  // Whether the span saves enough to be worth a line in a plan.
  [[nodiscard]] bool saves_enough(Span span) const;
  // The operator that makes the block. If compiled code makes it in backward, the last operator of that graph.
  [[nodiscard]] Id last_op_for(Id block) const;
  [[nodiscard]] bool is_view(Id op) const { return process.operators[process.ops[op].op].view; }
  [[nodiscard]] bool is_within(Id module, Id ancestor) const;

  const Subject subject;
  const trace::Process& process;
  std::vector<BlockFacts> blocks;
  std::vector<OpFacts> ops;            // and one more, for `before`
  std::vector<std::vector<Id>> calls;  // by module; finished ones only

 private:
  void index_ops();
  void find_holds();
  void add_hold(Id block, Id op, Id saved_at);
  void find_releases();
  [[nodiscard]] bool only_autograd_keeps(Id block) const;
  void find_cached_casts();

  Work step_work_;
};

// Calls `visit(tensor, argument's index)` for each argument on a card.
template <typename Visit>
void for_each_input(const trace::Op& op, Visit visit) {
  for (std::size_t index = 0; index < op.arguments.size(); ++index) {
    for (const trace::Tensor& tensor : op.arguments[index].tensors) {
      if (tensor.block != kNone) visit(tensor, index);
    }
  }
}

}  // namespace oomless::plan

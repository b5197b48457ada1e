#include <algorithm>
#include <bit>
#include <set>

#include "plan/slicing/rules.h"
#include "plan/slicing/slicing.h"
#include "plan/slicing/uses.h"

namespace oomless::plan::slicing {
namespace {

using trace::Op;
using trace::Tensor;

// The parts of the budget that one block of scores may take. Backward holds about five such tensors.
constexpr int kRowShares[] = {32, 256};
constexpr Bytes kSmallestBlock = 256, kLargestBlock = kGiB;
constexpr Id kLongestChain = 200;  // operators from one product to the other

// From the product of queries and keys to the product with the values.
struct Chain {
  Span span;
  std::set<Id> blocks;  // the scores and what is made of them
  std::int64_t elements = 0;
  Bytes scores = 0, widest = 0;
  int steps = 0;
  bool normalised = false;
  bool plain = true;  // nothing but a scale, one softmax and casts
};

bool is_product(std::string_view name) { return is_one_of(name, {"bmm", "baddbmm", "mm"}); }

class ChainFinder {
 public:
  explicit ChainFinder(const Subject& subject) : subject_(subject), process_(subject.process) {}

  [[nodiscard]] std::optional<Chain> starting_at(Id first) const {
    std::optional<Chain> chain = start(first);
    for (Id id = first + 1; chain && id < process_.ops.size() && id < first + kLongestChain; ++id) {
      const Op& op = process_.ops[id];
      int from_chain = 0, others = 0;
      for_each_input(op, [&](std::size_t, const Tensor& tensor) {
        ++(chain->blocks.contains(tensor.block) ? from_chain : others);
      });
      if (from_chain == 0 || only_views(process_, op)) continue;
      if (op.outputs.empty() || op.outputs[0].block == kNone || draws_random_numbers(process_, op)) break;
      const trace::Layout& result = process_.layouts[op.outputs[0].layout];
      const std::string_view name = short_name(process_, op);
      if (is_product(name) && result.elements() < chain->elements) {
        chain->span.end_op = id + 1;
        chain->plain = chain->plain && has_fused_kernel(result.dtype, result.shape.back());
        return chain->steps > 0 ? chain : std::nullopt;
      }
      const bool is_softmax = is_one_of(name, {"_softmax", "_safe_softmax"});
      if (!is_softmax && !is_product(name) && !is_elementwise(process_, op) &&
          !is_one_of(name, {"_log_softmax", "amax", "max", "sum", "mean", "logsumexp", "cat"})) {
        break;
      }
      const bool is_scale = is_one_of(name, {"mul", "div"}) && from_chain == 1 && others == 0;
      chain->plain = chain->plain && (name == "_to_copy" || ((is_softmax || is_scale) && !chain->normalised));
      chain->normalised = chain->normalised || is_softmax;
      chain->blocks.insert(op.outputs[0].block);
      chain->widest = std::max(chain->widest, result.bytes());
      ++chain->steps;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] std::optional<Chain> start(Id first) const {
    const Op& op = process_.ops[first];
    const std::string_view name = short_name(process_, op);
    if (!is_product(name) || op.call == kNone || op.outputs.empty() || op.outputs[0].block == kNone)
      return std::nullopt;
    const std::size_t left = name == "baddbmm" ? 1 : 0;
    const trace::Layout& scores = process_.layouts[op.outputs[0].layout];
    if (scores.bytes() < subject_.budget / std::ranges::max(kRowShares) ||
        process_.blocks[op.outputs[0].block].device != subject_.device) {
      return std::nullopt;
    }
    Chain chain{{first, first}, {op.outputs[0].block}, scores.elements(), scores.bytes(), scores.bytes()};
    bool is_outer = true;
    for_each_input(op, [&](std::size_t position, const Tensor& tensor) {
      const trace::Layout& operand = process_.layouts[tensor.layout];
      if (position >= left) {
        is_outer = is_outer && operand.elements() < scores.elements();
        if (position == left) chain.plain = chain.plain && has_fused_kernel(scores.dtype, operand.shape.back());
      } else if (number(process_, op, "beta", 1) != 0) {
        chain.plain = false;
      } else if (tensor.block != kNone) {
        chain.blocks.insert(tensor.block);  // ignored, and never made under the fix
      }
    });
    return is_outer ? std::optional(chain) : std::nullopt;
  }

  // The memory-efficient kernel's conditions. Where this is wrong, the fix goes by rows after all.
  [[nodiscard]] bool has_fused_kernel(std::string_view dtype, std::int64_t depth) const {
    return depth % 8 == 0 &&
           (dtype == "float32" || dtype == "float16" || (dtype == "bfloat16" && subject_.card.capability >= 80));
  }

  const Subject& subject_;
  const trace::Process& process_;
};

// The module whose call holds the whole chain. A linear layer's product is not one that the fix can defer.
Id module_of(const trace::Process& process, const Chain& chain) {
  const bool is_linear = short_name(process, process.ops[chain.span.first_op]) == "mm" && !chain.normalised;
  Id call = process.ops[chain.span.first_op].call;
  if (is_linear || process.modules[process.calls[call].module].type == "Linear") return kNone;
  while (call != kNone && process.calls[call].end != kNone && process.calls[call].end_op < chain.span.end_op) {
    call = process.calls[call].parent;
  }
  return call == kNone ? kNone : process.calls[call].module;
}

void add_effect(const Subject& subject, const Uses& uses, const Chain& chain, Bytes block_bytes, bool fused,
                Effect& effect) {
  const trace::Process& process = subject.process;
  const std::int64_t count = (chain.widest + block_bytes - 1) / block_bytes;
  const auto shrink = [&](Id block) {
    effect.resized.push_back({block, fused ? 0 : process.blocks[block].size / count});
  };
  const auto shrink_made_by = [&](Id op) {
    for (const Id block : uses.made[op]) {
      if (process.blocks[block].requested >= chain.scores / 2 && !chain.blocks.contains(block)) shrink(block);
    }
  };
  std::ranges::for_each(chain.blocks, shrink);
  const std::vector<Id> backward = uses.backward_of(chain.span);
  for (Id id = backward.empty() ? 1 : backward.front(); id <= (backward.empty() ? 0 : backward.back()); ++id) {
    if (process.ops[id].forward >= chain.span.first_op && process.ops[id].forward < chain.span.end_op)
      shrink_made_by(id);
  }
  Recomputation recomputation{chain.span, {}};
  for (Id id = chain.span.first_op; id < chain.span.end_op; ++id) {
    bool in_chain = id == chain.span.first_op;
    for_each_input(process.ops[id], [&](std::size_t, const Tensor& tensor) {
      in_chain = in_chain || chain.blocks.contains(tensor.block);
      if (tensor.block != kNone && !chain.blocks.contains(tensor.block)) recomputation.inputs.push_back(tensor.block);
    });
    if (in_chain && id + 1 < chain.span.end_op) shrink_made_by(id);
  }
  const Op& last = process.ops[chain.span.end_op - 1];
  const Bytes result = process.blocks[last.outputs[0].block].size;
  if (fused) {
    // The kernel keeps its own copy of the result, and repeats the first product in backward.
    const Id until = backward.empty() ? last.event : process.ops[backward.back()].event;
    effect.extra.push_back({result, last.event, until});
    effect.seconds += work_of(process, process.ops[chain.span.first_op], subject.card).seconds;
  } else {
    effect.seconds += static_cast<double>(count * (chain.steps + 6)) * (backward.empty() ? 1 : 4) * kLaunchSeconds;
    if (!backward.empty() && !uses.in_backward(last.event)) effect.recomputed.push_back(std::move(recomputation));
  }
  if (!backward.empty()) {
    // A fused kernel makes the gradients of queries, keys and values at once.
    effect.extra.push_back(
        {(fused ? 3 : 2) * result, process.ops[backward.front()].event, process.ops[backward.back()].event});
  }
}

}  // namespace

std::vector<Candidate> attention_by_rows(const Subject& subject) {
  const trace::Process& process = subject.process;
  const ChainFinder finder(subject);
  std::map<Id, std::vector<Chain>> by_module;
  for (Id id = 0; id < process.ops.size(); ++id) {
    std::optional<Chain> chain = finder.starting_at(id);
    const Id module = chain ? module_of(process, *chain) : kNone;
    if (module != kNone) by_module[module].push_back(std::move(*chain));
  }
  if (by_module.empty()) return {};

  const Uses uses(process);
  std::set<Bytes> block_sizes;
  for (const int share : kRowShares) {
    const Bytes size = std::clamp(subject.budget / share, kSmallestBlock, kLargestBlock);
    block_sizes.insert(static_cast<Bytes>(std::bit_floor(static_cast<std::uint64_t>(size))));
  }
  std::vector<Candidate> candidates;
  for (const auto& [id, chains] : by_module) {
    const trace::Module& module = process.modules[id];
    const bool fuse = !uses.differentiates_twice &&
                      std::ranges::all_of(chains, [](const Chain& chain) { return chain.plain && chain.normalised; });
    for (const Bytes block_bytes : block_sizes) {
      Candidate candidate;
      candidate.fix = {.id = "attention_rows", .target = module.name};
      candidate.alternatives = "attention_rows " + module.name;
      candidate.fix.options = {{"type", module.type}, {"block_bytes", block_bytes}, {"fuse", fuse}};
      for (const Chain& chain : chains) {
        if (chain.scores >= block_bytes) add_effect(subject, uses, chain, block_bytes, fuse, candidate.effect);
      }
      if (!candidate.effect.resized.empty()) candidates.push_back(std::move(candidate));
    }
  }
  return candidates;
}

}  // namespace oomless::plan::slicing

#include <algorithm>
#include <set>

#include "plan/slicing/flow.h"
#include "plan/slicing/slicing.h"

namespace oomless::plan::slicing {
namespace {

using trace::Call;
using trace::Tensor;

// A call that holds less than this part of the budget is left to the exact fixes.
constexpr int kWorthSlicing = 16;
// Slices may wait on the host where a call's arguments and results take this part of the budget.
constexpr int kWorthOffloading = 4;
// The parts of the budget that one slice may be offered.
constexpr int kShares[] = {2, 4, 8, 16, 48};
constexpr std::size_t kMostCutsTried = 48;

using Ranks = std::map<std::string, std::int64_t>;

Ranks ranks_of(const trace::Process& process, const Call& call) {
  Ranks ranks;
  for (const auto& [name, tensor] : arguments_of(call)) ranks[name] = std::ssize(process.layouts[tensor->layout].shape);
  return ranks;
}

// The most that the call's own tensors take at once.
Bytes working_set(const Subject& subject, const Call& call) {
  Bytes held = 0, most = 0;
  for (Id id = call.begin; id < call.end; ++id) {
    const trace::Event& event = subject.process.events[id];
    if (event.kind != trace::Event::Kind::allocate && event.kind != trace::Event::Kind::free) continue;
    const trace::Block& block = subject.process.blocks[event.index];
    if (block.device != subject.device || block.allocated < call.begin) continue;
    held += event.kind == trace::Event::Kind::allocate ? block.size : -block.size;
    most = std::max(most, held);
  }
  return most;
}

// Each dimension of each argument, with the other arguments whole or cut where their extents allow.
std::vector<Cuts> possible_cuts(const trace::Process& process, const Call& call) {
  auto arguments = arguments_of(call);
  const auto shape = [&](const auto& argument) -> const auto& {
    return process.layouts[argument.second->layout].shape;
  };
  std::vector<Cuts> all;
  for (const auto& seed : arguments) {
    for (std::int64_t dim = 0; dim < std::ssize(shape(seed)); ++dim) {
      const std::int64_t length = shape(seed)[dim];
      if (length < 2) continue;
      std::vector<Cuts> choices{{{seed.first, dim}}};
      for (const auto& other : arguments) {
        if (other.first == seed.first) continue;
        std::vector<Cuts> extended;
        for (const Cuts& choice : choices) {
          for (std::int64_t along = 0; along < std::ssize(shape(other)); ++along) {
            const std::int64_t extent = shape(other)[along];
            if (extent == length || (along == 0 && dim == 0 && extent > length && extent % length == 0)) {
              extended.emplace_back(choice)[other.first] = along;
            }
          }
          extended.push_back(choice);
        }
        extended.resize(std::min(extended.size(), kMostCutsTried));
        choices = std::move(extended);
      }
      for (Cuts& choice : choices) {
        if (std::ranges::find(all, choice) == all.end()) all.push_back(std::move(choice));
      }
    }
  }
  return all;
}

// One way to slice a module, shown to be safe in every call that it would apply to.
class Slicing {
 public:
  Slicing(const Subject& subject, const Uses& uses, Cuts cuts)
      : subject_(subject), process_(subject.process), uses_(uses), cuts_(std::move(cuts)) {}

  // The largest call comes first.
  bool holds_in(const std::vector<const Call*>& calls) {
    for (const Call* call : calls) {
      const std::int64_t length = length_of(process_, *call, cuts_);
      if (length == 0) continue;  // it runs whole
      std::optional<Flow> flow = length == 1 && !flows_.empty() ? Flow{1} : follow(uses_, *call, cuts_);
      if (!flow || (flows_.empty() && flow->joins.empty())) return false;
      if (!flows_.empty() && !flow->joins.empty() && flow->joins != flows_[0].second.joins) return false;
      flows_.emplace_back(call, std::move(*flow));
    }
    return !flows_.empty();
  }

  // Of the largest call: the part of its new memory that does not shrink, however thin the slices.
  [[nodiscard]] double whole_part() const {
    const auto& [call, flow] = flows_[0];
    double whole = 0, all = 1;
    for (Id id = call->first_op; id < call->end_op; ++id) {
      for (const Id block : uses_.made[id]) {
        const auto size = static_cast<double>(process_.blocks[block].size);
        whole += flow.ops.contains(id) ? size / static_cast<double>(flow.length) : size;
        all += size;
      }
    }
    return whole / all;
  }

  void add_candidates(Bytes largest, std::vector<Candidate>& candidates) const {
    const auto& [call, flow] = flows_[0];
    std::set<std::int64_t> sizes;
    for (const int share : kShares) {
      const std::int64_t count = std::max<std::int64_t>(2, largest * share / std::max<Bytes>(subject_.budget, 1) + 1);
      sizes.insert((flow.length + count - 1) / count);
    }
    if (cut_bytes(*call) + result_bytes(*call) >= subject_.budget / kWorthOffloading)
      candidates.push_back(offloading(cut_elements(*call) / flow.length * *sizes.begin()));
    for (const std::int64_t size : sizes) {
      const std::int64_t elements = cut_elements(*call) / flow.length * size;
      Candidate candidate{.fix = fix(elements), .alternatives = "slice_call " + process_.modules[call->module].name};
      for (const auto& [each, its_flow] : flows_) add_effect(*each, its_flow, elements, false, candidate.effect);
      candidates.push_back(std::move(candidate));
    }
  }

 private:
  [[nodiscard]] std::int64_t cut_elements(const Call& call) const {
    std::int64_t elements = 0;
    for (const auto& [name, tensor] : arguments_of(call)) {
      if (cuts_.contains(name)) elements += process_.layouts[tensor->layout].elements();
    }
    return std::max<std::int64_t>(elements, 1);
  }

  [[nodiscard]] Bytes cut_bytes(const Call& call) const {
    Bytes bytes = 0;
    for (const auto& [name, tensor] : arguments_of(call)) {
      if (cuts_.contains(name)) bytes += process_.layouts[tensor->layout].bytes();
    }
    return bytes;
  }

  [[nodiscard]] Bytes result_bytes(const Call& call) const {
    Bytes bytes = 0;
    for (const Tensor& tensor : call.outputs) bytes += process_.layouts[tensor.layout].bytes();
    return bytes;
  }

  // Arguments wait on the host until backward; results and gradients only until they are joined.
  [[nodiscard]] Candidate offloading(std::int64_t elements) const {
    const Call& largest = *flows_[0].first;
    Candidate candidate{.fix = fix(elements), .alternatives = "slice_call " + process_.modules[largest.module].name};
    candidate.fix.options["offload"] = true;
    Effect& effect = candidate.effect;
    std::map<Id, Bytes> waiting;  // by step
    for (const auto& [call, flow] : flows_) {
      add_effect(*call, flow, elements, true, effect);
      const std::vector<Id> backward = uses_.backward_of({call->first_op, call->end_op});
      const Bytes moved = result_bytes(*call) + (backward.empty() ? 0 : 2 * cut_bytes(*call));
      effect.seconds += 2 * transfer_seconds(moved, subject_.card);
      if (!backward.empty()) waiting[process_.events[call->begin].step] += cut_bytes(*call);
    }
    for (const auto& [step, bytes] : waiting) effect.host_bytes = std::max(effect.host_bytes, bytes);
    effect.host_bytes += std::max(cut_bytes(largest), result_bytes(largest));
    return candidate;
  }

  [[nodiscard]] Fix fix(std::int64_t elements) const {
    const auto& [call, flow] = flows_[0];
    const trace::Module& module = process_.modules[call->module];
    std::map<std::string, std::int64_t> outputs;
    for (const std::int64_t dim : flow.joins) outputs.emplace(std::to_string(outputs.size()), dim);
    Fix fix{.id = "slice_call", .target = module.name};
    fix.options = {{"type", module.type},
                   {"ranks", ranks_of(process_, *call)},
                   {"inputs", cuts_},
                   {"outputs", outputs},
                   {"elements", elements}};
    if (std::ranges::none_of(flows_, [](const auto& entry) { return entry.first->training; })) {
      fix.options["training"] = false;
    }
    return fix;
  }

  void add_effect(const Call& call, const Flow& flow, std::int64_t elements, bool offloads, Effect& effect) const {
    // As python/oomless/replay/slices.py counts them.
    const std::int64_t most = std::max<std::int64_t>(1, elements * flow.length / cut_elements(call));
    const std::int64_t count = (flow.length + most - 1) / most, size = (flow.length + count - 1) / count;
    const auto shrink = [&](Id block) {
      effect.resized.push_back({block, process_.blocks[block].size / flow.length * size});
    };
    const std::vector<Id> backward = uses_.backward_of({call.first_op, call.end_op});
    Bytes results = 0;
    for (Id id = call.first_op; id < call.end_op; ++id) {
      const trace::Op& op = process_.ops[id];
      const double repeated = flow.ops.contains(id) ? weight_seconds(op) : work_of(process_, op, subject_.card).seconds;
      effect.seconds += static_cast<double>(count - 1) * (backward.empty() ? 1 : 4) * repeated;
      if (!flow.ops.contains(id)) continue;
      for (const Id block : uses_.made[id]) {
        if (std::ranges::find(call.outputs, block, &Tensor::block) == call.outputs.end()) {
          shrink(block);
        } else {
          results += process_.blocks[block].size;
          // The whole result exists from the first slice on, or only after the last.
          if (!offloads)
            effect.extra.push_back({process_.blocks[block].size, call.begin, process_.blocks[block].allocated - 1});
          effect.extra.push_back({process_.blocks[block].size / count, process_.blocks[block].allocated, call.end});
        }
      }
    }
    effect.seconds += 2 * static_cast<double>(results) / (subject_.card.memory_gb_per_s * 1e9);
    const Bytes piece = offloads ? cut_bytes(call) / flow.length * size : 0;  // a copy, and later an upload
    effect.extra.push_back({piece, call.begin, call.end});
    if (backward.empty()) return;

    Recomputation recomputation{{call.first_op, call.end_op}, {}};
    Bytes gradients = 0;  // of the cut arguments: whole from the first slice on, or only after the last
    for (const auto& [name, tensor] : arguments_of(call)) {
      if (tensor->block != kNone)
        (offloads && cuts_.contains(name) ? recomputation.parked : recomputation.inputs).push_back(tensor->block);
      if (tensor->requires_grad && cuts_.contains(name)) gradients += process_.layouts[tensor->layout].bytes();
    }
    if (!uses_.in_backward(call.begin)) effect.recomputed.push_back(std::move(recomputation));
    add_backward(flow, backward, shrink, effect);
    effect.extra.push_back(
        {offloads ? piece : gradients, process_.ops[backward.front()].event, process_.ops[backward.back()].event});
    if (count > 1) add_weight_gradients(call, backward, effect);
  }

  // Autograd adds up the slices' shares, so all are on the card from the first slice until the last, whatever other
  // fixes do with them then.
  void add_weight_gradients(const Call& call, const std::vector<Id>& backward, Effect& effect) const {
    const Id first = process_.ops[backward.front()].event, last = process_.ops[backward.back()].event;
    std::set<Id> trained;
    for (Id id = call.first_op; id < call.end_op; ++id) {
      for_each_input(process_.ops[id], [&](std::size_t, const Tensor& tensor) {
        if (tensor.requires_grad && tensor.block != kNone && process_.blocks[tensor.block].role == trace::Role::weights)
          trained.insert(tensor.block);
      });
    }
    if (trained.empty()) return;
    Bytes sums = 0, share = 0;  // and the one that is being added
    for (const Id weight : trained) {
      sums += process_.blocks[weight].size;
      share = std::max(share, process_.blocks[weight].size);
    }
    effect.extra.push_back({sums + share, first, last});
    for (Id id = backward.front(); id <= backward.back(); ++id) {
      for (const Id block : uses_.made[id]) {
        if (process_.blocks[block].role == trace::Role::gradients) effect.absent.push_back({block, first, last + 1});
      }
    }
  }

  template <typename Shrink>
  void add_backward(const Flow& flow, const std::vector<Id>& backward, const Shrink& shrink, Effect& effect) const {
    const Id first = process_.ops[backward.front()].event, last = process_.ops[backward.back()].event;
    const Id after = backward.back() + 2 < process_.ops.size() ? process_.ops[backward.back() + 2].event : last;
    std::set<Id> arriving;  // the results' gradients, which stay until the last slice is done
    for (const Id id : backward) {
      for_each_input(process_.ops[id], [&](std::size_t, const Tensor& tensor) {
        const Id made = tensor.block == kNone ? kNone : process_.blocks[tensor.block].allocated;
        if (made < first && uses_.in_backward(made) && process_.blocks[tensor.block].op < backward.front())
          arriving.insert(tensor.block);
      });
    }
    for (const Id id : arriving) {
      const trace::Block& block = process_.blocks[id];
      if (block.freed < last && block.first_saver == kNone) effect.extra.push_back({block.size, block.freed + 1, last});
    }
    for (Id id = backward.front(); id <= backward.back(); ++id) {
      const Id forward = process_.ops[id].forward;
      if (forward == kNone || (!flow.ops.contains(forward) && !only_views(process_, process_.ops[forward]))) continue;
      for (const Id block : uses_.made[id]) {
        const trace::Block& made = process_.blocks[block];
        if (made.role == trace::Role::gradients || made.size / flow.length == 0) continue;
        shrink(block);
        if (made.freed > after) effect.extra.push_back({made.size, last + 1, std::min<Id>(made.freed, last_event())});
      }
    }
  }

  [[nodiscard]] Id last_event() const { return static_cast<Id>(process_.events.size() - 1); }

  // Each slice launches the operator and reads its weights again.
  [[nodiscard]] double weight_seconds(const trace::Op& op) const {
    double bytes = 0;
    for_each_input(op, [&](std::size_t, const Tensor& tensor) {
      if (tensor.block != kNone && process_.blocks[tensor.block].role == trace::Role::weights) {
        bytes += static_cast<double>(process_.layouts[tensor.layout].bytes());
      }
    });
    return kLaunchSeconds + bytes / (subject_.card.memory_gb_per_s * 1e9);
  }

  const Subject& subject_;
  const trace::Process& process_;
  const Uses& uses_;
  Cuts cuts_;
  std::vector<std::pair<const Call*, Flow>> flows_;
};

void add_module(const Subject& subject, const Uses& uses, std::vector<const Call*> calls,
                std::vector<Candidate>& candidates) {
  Bytes largest = 0;
  for (const Call*& call : calls) {
    if (const Bytes size = working_set(subject, *call); size > largest && !call->outputs.empty()) {
      largest = size;
      std::swap(call, calls[0]);
    }
  }
  if (largest == 0 || largest < subject.budget / kWorthSlicing) return;
  const Ranks ranks = ranks_of(subject.process, *calls[0]);
  std::erase_if(calls, [&](const Call* call) { return ranks_of(subject.process, *call) != ranks; });

  std::optional<Slicing> best;
  for (Cuts& cuts : possible_cuts(subject.process, *calls[0])) {
    Slicing slicing(subject, uses, std::move(cuts));
    // An earlier dimension gives slices that are dense in memory, so a later one must be clearly better.
    if (slicing.holds_in(calls) && (!best || slicing.whole_part() < best->whole_part() - 0.02)) {
      best.emplace(std::move(slicing));
    }
  }
  if (best) best->add_candidates(largest, candidates);
}

}  // namespace

std::vector<Candidate> sliced_calls(const Subject& subject) {
  const Uses uses(subject.process);
  std::vector<std::vector<const Call*>> by_module(subject.process.modules.size());
  for (const Call& call : subject.process.calls) {
    if (call.module != kNone && call.end != kNone) by_module[call.module].push_back(&call);
  }
  std::vector<Candidate> candidates;
  for (Id module = 0; module < by_module.size(); ++module) {
    // A wrapper such as DDP must see each call once.
    if (subject.process.modules[module].name.ends_with('>')) continue;
    add_module(subject, uses, std::move(by_module[module]), candidates);
  }
  return candidates;
}

}  // namespace oomless::plan::slicing

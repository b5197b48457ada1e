#include "plan/slicing/flow.h"

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "plan/slicing/axis.h"
#include "plan/slicing/rules.h"

namespace oomless::plan::slicing {
namespace {

using trace::Op;
using trace::Tensor;

// What a block holds. One without a label is the same whole thing in every slice.
struct Label {
  enum class Kind : std::uint8_t {
    sliced,     // differs from position to position
    repeated,   // has the sliced dimension, and is the same at each position: an expanded class token
    constant,   // one value throughout
    counting,   // 0, 1, ... up to the length
    unwritten,  // if it is read, a kernel that the trace cannot see has filled it
    opaque      // depends on the slice in a way that no rule describes: a fused kernel's statistics
  };
  Kind kind{};
  Stripes stripes;
};
using Kind = Label::Kind;

// The sliced dimension within one operator.
struct Passage {
  int number = kMixed;  // in the signature
  std::int64_t outer = 1, inner = 1;

  bool operator==(const Passage&) const = default;
};

class Follower {
 public:
  Follower(const Uses& uses, const trace::Call& call, std::int64_t length)
      : uses_(uses), process_(uses.process), call_(call) {
    flow_.length = length;
  }

  std::optional<Flow> run(const Cuts& cuts) {
    if (!label_arguments(cuts)) return std::nullopt;
    for (Id id = call_.first_op; id < call_.end_op; ++id) {
      if (!step(id)) return std::nullopt;
    }
    if (!join_outputs() || (!uses_.in_backward(call_.begin) && (leaks() || input_changes_later()))) return std::nullopt;
    return std::move(flow_);
  }

 private:
  [[nodiscard]] const trace::Layout& layout(const Tensor& tensor) const { return process_.layouts[tensor.layout]; }
  [[nodiscard]] bool is(const Tensor& tensor, Kind kind) const {
    const auto found = labels_.find(tensor.block);
    return found != labels_.end() && found->second.kind == kind;
  }
  [[nodiscard]] bool is_local(Id block) const {
    return block != kNone && process_.blocks[block].allocated != kNone &&
           process_.blocks[block].allocated > call_.begin;
  }
  [[nodiscard]] std::optional<Axis> axis(const Tensor& tensor) const {
    if (!is(tensor, Kind::sliced) && !is(tensor, Kind::repeated)) return std::nullopt;
    return axis_of(layout(tensor), tensor.offset, labels_.at(tensor.block).stripes, flow_.length);
  }

  bool label_arguments(const Cuts& cuts) {
    const auto arguments = arguments_of(call_);
    for (const auto& [name, tensor] : arguments) {
      const auto cut = cuts.find(name);
      if (cut == cuts.end()) continue;
      if (tensor->block == kNone) return false;
      if (layout(*tensor).strides[cut->second] == 0) continue;
      const Axis along{static_cast<int>(cut->second), 1, layout(*tensor).shape[cut->second] / flow_.length};
      const std::optional<Stripes> stripes = stripes_of(layout(*tensor), tensor->offset, along, flow_.length);
      if (!stripes) return false;
      if (labels_.try_emplace(tensor->block, Label{Kind::sliced, *stripes}).first->second.stripes != *stripes) {
        return false;
      }
    }
    return std::ranges::none_of(arguments, [&](const auto& argument) {
      return !cuts.contains(argument.first) && is(*argument.second, Kind::sliced);
    });
  }

  bool step(Id id) {
    const Op& op = process_.ops[id];
    if (draws_random_numbers(process_, op) || uses_batch_statistics(process_, op)) return false;
    if (only_views(process_, op)) return is_safe_view(op);
    const std::string_view name = short_name(process_, op);
    const bool takes_shape_only = name.starts_with("new_");
    const bool ignores_first = takes_shape_only || name.ends_with("_like") ||
                               is_one_of(name, {"copy", "fill", "zero"}) || number(process_, op, "beta", 1) == 0;
    std::vector<const Tensor*> inputs, results;
    bool safe = true;
    for_each_input(op, [&](std::size_t position, const Tensor& tensor) {
      const bool is_written = writes_to(process_, op, position);
      const bool is_read = !(position == 0 && ignores_first) && !(position > 0 && is_written);
      if (is_written) results.push_back(&tensor);
      if (!takes_shape_only && (is_read || !is(tensor, Kind::unwritten))) inputs.push_back(&tensor);
      safe = safe && (!is_written || is_local(tensor.block));
      safe = safe && !(is_read && (is(tensor, Kind::opaque) || is(tensor, Kind::unwritten)));
    });
    if (!safe) return false;
    const bool in_place = !results.empty();
    if (!in_place) {
      for (const Tensor& output : op.outputs) results.push_back(&output);
    }
    if (std::ranges::none_of(inputs, [&](const Tensor* input) { return is(*input, Kind::sliced); })) {
      label_unsliced(op, inputs, results, in_place);
      return true;
    }
    flow_.ops.insert(id);
    if (name != "empty_like") return label_sliced(op, inputs, results, in_place);
    labels_[results[0]->block] = {Kind::unwritten};
    return true;
  }

  // Strides show what most views do. They do not show what these would do at another length.
  [[nodiscard]] bool is_safe_view(const Op& op) const {
    if (op.arguments.empty() || op.arguments[0].tensors.empty()) return true;
    const Tensor& source = op.arguments[0].tensors[0];
    if (!is(source, Kind::sliced)) return true;
    const std::optional<Axis> along = axis(source);
    if (!along) return false;
    const std::string_view name = short_name(process_, op);
    const int rank = static_cast<int>(layout(source).shape.size());
    const bool on_axis = (static_cast<int>(number(process_, op, "dim", 0)) + rank) % rank == along->dim;
    if (name == "squeeze") return process_.argument(op, "dim") != nullptr && !on_axis;
    constexpr double kToTheEnd = std::numeric_limits<std::int32_t>::max();
    if (name == "slice") return !on_axis || number(process_, op, "end", kToTheEnd) >= kToTheEnd;
    return !(on_axis && (name.find("split") != std::string_view::npos || name == "unbind"));
  }

  // x[arange(n), i] picks from each position, and does so in a slice too.
  [[nodiscard]] const Tensor* counting_index(const Op& op) const {
    if (short_name(process_, op) != "index" || op.arguments.size() < 2 || op.arguments[1].tensors.empty())
      return nullptr;
    const Tensor& index = op.arguments[1].tensors[0];
    const std::optional<Axis> along = axis(op.arguments[0].tensors[0]);
    const bool counts = is(index, Kind::counting) && layout(index).elements() == flow_.length &&
                        layout(index).shape[0] == flow_.length && index.offset == 0;
    return counts && along && along->dim == 0 && along->inner * along->outer == 1 ? &index : nullptr;
  }

  [[nodiscard]] std::optional<Signature> signature(const Op& op, const Tensor* counter) const {
    std::optional<Signature> found = signature_of(process_, op);
    if (!found || short_name(process_, op) != "index") return found;
    for (const Tensor& index : op.arguments[1].tensors) {
      if (index.layout != kNone && layout(index).item_size == 1) return std::nullopt;  // a mask
    }
    if (counter != nullptr) found->inputs[0].second[0] = found->number_of(*counter, 0);
    return found;
  }

  [[nodiscard]] static std::optional<Passage> passage(const Signature& signature, const Tensor& input,
                                                      const std::optional<Axis>& along) {
    if (!along || signature.number_of(input, along->dim) == kMixed) return std::nullopt;
    return Passage{signature.number_of(input, along->dim), along->outer, along->inner};
  }

  // Whether the input has the passage's dimension as the others do, or needs none.
  [[nodiscard]] bool agrees(const Signature& signature, const Tensor& input, const Passage& wanted) const {
    if (passage(signature, input, axis(input)) == wanted) return true;
    if (is(input, Kind::sliced)) return false;
    const trace::Layout& form = layout(input);
    for (int dim = 0; dim < std::ssize(form.shape); ++dim) {
      const bool varies = form.shape[dim] > 1 && form.strides[dim] != 0 && !is(input, Kind::constant);
      if (varies && signature.number_of(input, dim) == wanted.number) return false;
    }
    return true;
  }

  [[nodiscard]] std::optional<Stripes> stripes_in(const Tensor& result, const Dims& dims, const Passage& along) const {
    if (result.block == kNone || layout(result).shape.size() != dims.size()) return std::nullopt;
    const int dim = static_cast<int>(std::ranges::find(dims, along.number) - dims.begin());
    if (dim == std::ssize(dims) || layout(result).shape[dim] != along.outer * flow_.length * along.inner) {
      return std::nullopt;
    }
    return stripes_of(layout(result), result.offset, {dim, along.outer, along.inner}, flow_.length);
  }

  bool label_sliced(const Op& op, const std::vector<const Tensor*>& inputs, const std::vector<const Tensor*>& results,
                    bool in_place) {
    const Tensor* counter = counting_index(op);
    const std::optional<Signature> rule = signature(op, counter);
    if (!rule) return false;
    const Tensor& first = **std::ranges::find_if(inputs, [&](const Tensor* input) { return is(*input, Kind::sliced); });
    const std::optional<Passage> along = passage(*rule, first, axis(first));
    if (!along || results.empty() ||
        !std::ranges::all_of(inputs, [&](const Tensor* in) { return in == counter || agrees(*rule, *in, *along); })) {
      return false;
    }
    for (std::size_t index = 0; index < results.size(); ++index) {
      const Tensor& result = *results[index];
      const auto stripes =
          index < rule->outputs.size() ? stripes_in(result, rule->outputs[index], *along) : std::nullopt;
      if (!stripes && (index == 0 || in_place)) return false;
      if (in_place && is(result, Kind::sliced)) continue;
      if (in_place && !may_become(result, *stripes)) return false;
      if (result.block != kNone) labels_[result.block] = stripes ? Label{Kind::sliced, *stripes} : Label{Kind::opaque};
    }
    return true;
  }

  // What a write leaves of the block's old content must be the same at each position.
  [[nodiscard]] bool may_become(const Tensor& written, const Stripes& stripes) const {
    return is(written, Kind::constant) || is(written, Kind::unwritten) ||
           (is(written, Kind::repeated) && labels_.at(written.block).stripes == stripes) ||
           layout(written).bytes() >= process_.blocks[written.block].requested;
  }

  // An expanded dimension of the right extent is taken for the sliced one. If that is chance, nothing follows from it.
  [[nodiscard]] std::optional<Axis> repeated_axis(const Tensor& tensor) const {
    const trace::Layout& form = layout(tensor);
    if (const std::optional<Axis> known = axis(tensor)) return known;
    for (int dim = 0; dim < std::ssize(form.shape); ++dim) {
      if (form.strides[dim] == 0 && form.shape[dim] == flow_.length) return Axis{dim};
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Stripes> repetition(const Op& op, const std::vector<const Tensor*>& inputs,
                                                  const Tensor& result) const {
    if (const trace::Argument* repeats = process_.argument(op, "repeats"); short_name(process_, op) == "repeat") {
      for (int dim = 0; repeats != nullptr && dim < std::ssize(repeats->integers); ++dim) {
        if (repeats->integers[dim] == flow_.length && layout(result).shape[dim] == flow_.length) {
          return stripes_of(layout(result), result.offset, {dim}, flow_.length);
        }
      }
    }
    for (const Tensor* input : inputs) {
      const std::optional<Axis> repeated = repeated_axis(*input);
      const std::optional<Signature> rule = repeated ? signature(op, nullptr) : std::nullopt;
      const std::optional<Passage> along = rule ? passage(*rule, *input, repeated) : std::nullopt;
      if (along && std::ranges::all_of(inputs, [&](const Tensor* other) { return agrees(*rule, *other, *along); })) {
        return stripes_in(result, rule->outputs[0], *along);
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Label> unsliced_label(const Op& op, const std::vector<const Tensor*>& inputs,
                                                    const Tensor& result) const {
    const std::string_view name = short_name(process_, op);
    const auto is_constant = [&](const Tensor* input) {
      return is(*input, Kind::constant) || layout(*input).elements() == 1;
    };
    if (name.starts_with("empty") || name.starts_with("new_empty")) return Label{Kind::unwritten};
    if (name.ends_with("_like") || name.starts_with("new_") ||
        is_one_of(name, {"zeros", "ones", "full", "fill", "zero"}) ||
        (is_elementwise(process_, op) && std::ranges::all_of(inputs, is_constant))) {
      return Label{Kind::constant};
    }
    if (name == "arange" && number(process_, op, "start", 0) == 0 && number(process_, op, "step", 1) == 1) {
      return layout(result).elements() == flow_.length ? std::optional(Label{Kind::counting}) : std::nullopt;
    }
    const std::optional<Stripes> stripes = repetition(op, inputs, result);
    return stripes ? std::optional(Label{Kind::repeated, *stripes}) : std::nullopt;
  }

  void label_unsliced(const Op& op, const std::vector<const Tensor*>& inputs, const std::vector<const Tensor*>& results,
                      bool in_place) {
    for (const Tensor* result : results) {
      if (result->block == kNone) continue;
      const bool is_whole = !in_place || layout(*result).bytes() >= process_.blocks[result->block].requested;
      const auto label = is_whole && result == results[0] ? unsliced_label(op, inputs, *result) : std::nullopt;
      labels_.erase(result->block);
      if (label) labels_[result->block] = *label;
    }
  }

  bool join_outputs() {
    for (const Tensor& output : call_.outputs) {
      if (output.layout == kNone || is(output, Kind::opaque) || is(output, Kind::unwritten)) return false;
      if (is(output, Kind::sliced)) {
        const std::optional<Axis> along = axis(output);
        if (!along || along->outer != 1) return false;
        flow_.joins.push_back(along->dim);
        continue;
      }
      // Its extent may have come from an argument's, which would shrink it.
      const auto might_shrink = [&](std::int64_t extent) { return extent % flow_.length == 0; };
      if (std::ranges::any_of(layout(output).shape, might_shrink)) return false;
      flow_.joins.push_back(-1);
    }
    // The script's own checkpointing may break a call off before it returns.
    return call_.outputs.empty() ? uses_.in_backward(call_.begin) : std::ranges::max(flow_.joins) >= 0;
  }

  // A tensor that is left in an attribute or a cache would hold the last slice only.
  [[nodiscard]] bool leaks() const {
    return std::ranges::any_of(labels_, [&](const auto& entry) {
      const auto& [id, label] = entry;
      const trace::Block& block = process_.blocks[id];
      if ((label.kind != Kind::sliced && label.kind != Kind::opaque) || !is_local(id)) return false;
      if (std::ranges::find(call_.outputs, id, &Tensor::block) != call_.outputs.end()) return false;
      return uses_.last_forward_reader[id] >= call_.end_op || (block.freed > call_.end && block.first_saver == kNone);
    });
  }

  // Backward needs the arguments as they were.
  [[nodiscard]] bool input_changes_later() const {
    const std::vector<Id> backward = uses_.backward_of({call_.first_op, call_.end_op});
    return !backward.empty() && std::ranges::any_of(arguments_of(call_), [&](const auto& argument) {
      const Id block = argument.second->block;
      return block != kNone && std::ranges::any_of(uses_.writers[block], [&](Id writer) {
               return writer >= call_.end_op && writer < backward.back();
             });
    });
  }

  const Uses& uses_;
  const trace::Process& process_;
  const trace::Call& call_;
  std::unordered_map<Id, Label> labels_;
  Flow flow_;
};

}  // namespace

std::vector<std::pair<std::string, const Tensor*>> arguments_of(const trace::Call& call) {
  std::vector<std::pair<std::string, const Tensor*>> named;
  for (const trace::CallArgument& argument : call.inputs) {
    for (std::size_t index = 0; index < argument.tensors.size(); ++index) {
      if (argument.tensors[index].layout == kNone) continue;
      named.emplace_back(argument.name + (index == 0 ? "" : "." + std::to_string(index)), &argument.tensors[index]);
    }
  }
  return named;
}

std::int64_t length_of(const trace::Process& process, const trace::Call& call, const Cuts& cuts) {
  std::vector<std::int64_t> extents;
  for (const auto& [name, tensor] : arguments_of(call)) {
    if (const auto cut = cuts.find(name); cut != cuts.end()) {
      extents.push_back(process.layouts[tensor->layout].shape[cut->second]);
    }
  }
  const std::int64_t length = extents.empty() ? 0 : std::ranges::min(extents);
  return length > 0 && std::ranges::all_of(extents, [&](auto extent) { return extent % length == 0; }) ? length : 0;
}

std::optional<Flow> follow(const Uses& uses, const trace::Call& call, const Cuts& cuts) {
  const std::int64_t length = length_of(uses.process, call, cuts);
  if (length < 2 || call.end == kNone) return std::nullopt;
  return Follower(uses, call, length).run(cuts);
}

}  // namespace oomless::plan::slicing

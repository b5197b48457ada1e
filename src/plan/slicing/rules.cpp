#include "plan/slicing/rules.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <unordered_map>

namespace oomless::plan::slicing {
namespace {

using trace::Tensor;

Dims counting(int rank, int first = 0) {
  Dims dims(std::max(rank, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

// The first `passing` dimensions pass.
Dims leading(int rank, int passing) {
  Dims dims = counting(rank);
  std::fill(dims.begin() + std::clamp(passing, 0, rank), dims.end(), kMixed);
  return dims;
}

// Builds one operator's signature.
class Builder {
 public:
  Builder(const trace::Process& process, const trace::Op& op) : process_(process), op_(op) {}

  [[nodiscard]] const std::vector<Tensor>& list(std::size_t position) const {
    static const std::vector<Tensor> none;
    return position < op_.arguments.size() ? op_.arguments[position].tensors : none;
  }
  [[nodiscard]] const std::vector<std::int64_t>& shape(const Tensor& tensor) const {
    static const std::vector<std::int64_t> none;
    return tensor.layout == trace::kNone ? none : process_.layouts[tensor.layout].shape;
  }
  [[nodiscard]] int rank(const Tensor& tensor) const { return static_cast<int>(shape(tensor).size()); }
  [[nodiscard]] int rank(std::size_t position) const { return list(position).empty() ? 0 : rank(list(position)[0]); }
  [[nodiscard]] int output_rank() const { return op_.outputs.empty() ? rank(0) : rank(op_.outputs[0]); }
  [[nodiscard]] double number(std::string_view name, double otherwise) const {
    return slicing::number(process_, op_, name, otherwise);
  }
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view name) const {
    const trace::Argument* argument = process_.argument(op_, name);
    return argument == nullptr ? std::vector<std::int64_t>() : argument->integers;
  }
  [[nodiscard]] int dim(int otherwise, int rank) const { return wrapped(number("dim", otherwise), rank); }
  static int wrapped(std::int64_t dim, int rank) {
    return rank == 0 ? 0 : static_cast<int>((dim % rank + rank) % rank);
  }

  // A tensor of lower rank takes the last numbers, as in broadcasting.
  Builder& input(const Tensor& tensor, const Dims& dims) {
    if (rank(tensor) <= std::ssize(dims))
      signature.inputs.emplace_back(&tensor, Dims(dims.end() - rank(tensor), dims.end()));
    return *this;
  }
  Builder& input(std::size_t position, const Dims& dims) {
    for (const Tensor& tensor : list(position)) input(tensor, dims);
    return *this;
  }
  Builder& all_inputs(const Dims& dims) {
    for (std::size_t position = 0; position < op_.arguments.size(); ++position) input(position, dims);
    return *this;
  }
  Builder& output(const Dims& dims, int count = 1) {
    signature.outputs.insert(signature.outputs.end(), count, dims);
    return *this;
  }
  void through(const Dims& dims, int outputs = 1) { input(0, dims).output(dims, outputs); }

  Signature signature;

 private:
  const trace::Process& process_;
  const trace::Op& op_;
};

Dims without(Dims dims, const std::vector<std::int64_t>& mixed) {
  for (const std::int64_t dim : mixed) {
    if (!dims.empty()) dims[Builder::wrapped(dim, static_cast<int>(dims.size()))] = kMixed;
  }
  return dims;
}

void elementwise(Builder& op) { op.all_inputs(counting(op.output_rank())).output(counting(op.output_rank()), 2); }

// Products: the sum runs over kMixed.
auto product(std::size_t first, const Dims& left, const Dims& right, const Dims& result) {
  return [=](Builder& op) {
    if (first == 1) op.input(0, result);
    op.input(first, left).input(first + 1, right).output(result);
  };
}

auto along(int default_dim) {
  return [=](Builder& op) {
    const Dims dims = without(counting(op.output_rank()), {op.dim(default_dim, op.output_rank())});
    op.all_inputs(dims).output(dims, 2);
  };
}

auto except_last(int count) {
  return [=](Builder& op) { op.through(leading(op.rank(0), op.rank(0) - count), 2); };
}

void along_listed(Builder& op) {
  const std::vector<std::int64_t> dims = op.integers("dims");
  op.through(dims.empty() ? leading(op.rank(0), 0) : without(counting(op.rank(0)), dims));
}

void reduction(Builder& op) {
  const std::vector<std::int64_t> reduced = op.integers("dim");
  Dims dims = reduced.empty() ? leading(op.rank(0), 0) : without(counting(op.rank(0)), reduced);
  op.input(0, dims);
  if (op.output_rank() < op.rank(0)) std::erase(dims, kMixed);
  op.output(dims, 2);
}

void extremum(Builder& op) { op.list(1).empty() ? reduction(op) : elementwise(op); }

void stack(Builder& op) {
  Dims dims = counting(op.rank(0));
  op.input(0, dims);
  dims.insert(dims.begin() + op.dim(0, op.rank(0) + 1), kMixed);
  op.output(dims);
}

// A kernel of one position, moved by one, treats positions independently.
void convolution(Builder& op) {
  Dims dims = leading(op.rank(0), 1);
  for (int dim = 2; dim < op.rank(0) && op.rank(1) == op.rank(0); ++dim) {
    const auto all_are = [&](std::string_view name, std::int64_t value) {
      return std::ranges::all_of(op.integers(name), [&](std::int64_t given) { return given == value; });
    };
    if (op.shape(op.list(1)[0])[dim] == 1 && all_are("stride", 1) && all_are("padding", 0)) dims[dim] = dim;
  }
  op.through(dims);
}

void layer_norm(Builder& op) {
  op.through(leading(op.rank(0), op.rank(0) - static_cast<int>(op.integers("normalized_shape").size())), 3);
}

void group_norm(Builder& op) {
  op.input(0, leading(op.rank(0), 1)).output(leading(op.rank(0), 1)).output({0, kMixed}, 2);
}

// With batch statistics it never gets here.
void batch_norm(Builder& op) { op.through(without(counting(op.rank(0)), {1})); }

void constant_pad(Builder& op) {
  Dims dims = counting(op.rank(0));
  const std::vector<std::int64_t> pads = op.integers("pad");
  for (std::size_t index = 0; index < pads.size() && index / 2 < dims.size(); ++index) {
    if (pads[index] != 0) dims[dims.size() - 1 - index / 2] = kMixed;
  }
  op.through(dims);
}

void repeat(Builder& op) {
  Dims dims;
  for (const std::int64_t times : op.integers("repeats")) dims.push_back(times == 1 ? std::ssize(dims) : kMixed);
  op.through(dims);
}

void embedding(Builder& op) { op.input(1, counting(op.rank(1))).output(leading(op.rank(1) + 1, op.rank(1))); }

void index_select(Builder& op) {
  const int dim = op.dim(0, op.rank(0));
  op.input(0, without(counting(op.rank(0)), {dim})).input(2, {dim}).output(counting(op.rank(0)));
}

void gather(Builder& op) {
  const Dims dims = counting(op.rank(0));
  op.input(0, without(dims, {op.dim(0, op.rank(0))})).input(2, dims).output(dims);
}

// Only adjacent integer indices: their broadcast shape takes the place of the dimensions that they index.
void index(Builder& op) {
  const std::vector<Tensor>& indices = op.list(1);
  const auto is_given = [](const Tensor& tensor) { return tensor.layout != trace::kNone; };
  const auto first = std::ranges::find_if(indices, is_given), last = std::find_if_not(first, indices.end(), is_given);
  if (std::any_of(last, indices.end(), is_given)) return;
  const int start = static_cast<int>(first - indices.begin()), count = static_cast<int>(last - first);
  const int picked = op.output_rank() - op.rank(0) + count;
  Dims dims = counting(op.rank(0));
  for (int dim = start; dim < op.rank(0); ++dim) dims[dim] = dim < start + count ? kMixed : dim - count + picked;
  op.input(0, dims).input(1, counting(picked, start)).output(counting(op.output_rank()));
}

// The image is sampled anywhere, at the grid's positions.
void grid_sample(Builder& op) {
  Dims result = counting(op.rank(0), -1);
  if (result.size() < 2) return;
  result[0] = 0;
  result[1] = kMixed;
  op.input(0, leading(op.rank(0), 1)).input(1, leading(op.rank(1), op.rank(1) - 1)).output(result);
}

// A causal mask depends on the row's position. Keys may be shared between heads.
void attention(Builder& op) {
  const int rows = op.number("is_causal", 0) == 0 ? 2 : kMixed;
  const Dims queries{0, kMixed, rows, kMixed}, keys{0, kMixed, kMixed, kMixed};
  op.input(0, queries).input(1, keys).input(2, keys).input(3, queries).output(queries);
}

void unreduced_loss(Builder& op) {
  if (op.number("reduction", 1) == 0) elementwise(op);
}

void class_loss(Builder& op) {
  if (op.number("reduction", 1) != 0 || op.rank(0) < 2) return;
  Dims scores = counting(op.rank(1));
  op.input(1, scores).output(scores);
  scores.insert(scores.begin() + (scores.empty() ? 0 : 1), kMixed);
  op.input(0, scores);
}

using Rule = std::function<void(Builder&)>;

const std::unordered_map<std::string_view, Rule>& rules() {
  static const auto table = [] {
    const std::initializer_list<std::pair<std::vector<std::string_view>, Rule>> rows = {
        {{"mm"}, product(0, {0, kMixed}, {kMixed, 1}, {0, 1})},
        {{"addmm", "_addmm_activation"}, product(1, {0, kMixed}, {kMixed, 1}, {0, 1})},
        {{"bmm"}, product(0, {0, 1, kMixed}, {0, kMixed, 2}, {0, 1, 2})},
        {{"baddbmm"}, product(1, {0, 1, kMixed}, {0, kMixed, 2}, {0, 1, 2})},
        {{"mv"}, product(0, {0, kMixed}, {kMixed}, {0})},
        {{"convolution", "_convolution", "cudnn_convolution"}, convolution},
        {{"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "sort",
          "topk", "glu", "linalg_cross"},
         along(-1)},
        {{"cat", "scatter", "scatter_add"}, along(0)},
        {{"flip", "roll"}, along_listed},
        {{"stack"}, stack},
        {{"sum", "nansum", "mean", "prod", "amax", "amin", "argmax", "argmin", "any", "all", "var", "std", "var_mean",
          "std_mean", "logsumexp", "norm", "linalg_vector_norm"},
         reduction},
        {{"max", "min"}, extremum},
        {{"native_layer_norm", "_fused_rms_norm"}, layer_norm},
        {{"native_group_norm"}, group_norm},
        {{"native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"},
         batch_norm},
        {{"upsample_nearest1d", "upsample_linear1d", "reflection_pad1d", "replication_pad1d"}, except_last(1)},
        {{"upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d", "_upsample_bilinear2d_aa",
          "upsample_bicubic2d", "_upsample_bicubic2d_aa", "avg_pool2d", "max_pool2d_with_indices",
          "_adaptive_avg_pool2d", "adaptive_max_pool2d", "reflection_pad2d", "replication_pad2d", "tril", "triu"},
         except_last(2)},
        {{"upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d", "avg_pool3d",
          "max_pool3d_with_indices", "_adaptive_avg_pool3d", "reflection_pad3d", "replication_pad3d", "pixel_shuffle",
          "pixel_unshuffle"},
         except_last(3)},
        {{"constant_pad_nd"}, constant_pad},
        {{"repeat"}, repeat},
        {{"embedding"}, embedding},
        {{"index_select"}, index_select},
        {{"gather"}, gather},
        {{"index"}, index},
        {{"grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler"}, grid_sample},
        {{"_scaled_dot_product_efficient_attention", "_scaled_dot_product_flash_attention",
          "_scaled_dot_product_cudnn_attention"},
         attention},
        {{"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"},
         unreduced_loss},
        {{"nll_loss_forward", "nll_loss2d_forward"}, class_loss},
    };
    std::unordered_map<std::string_view, Rule> by_name;
    for (const auto& [names, rule] : rows) {
      for (const std::string_view name : names) by_name.emplace(name, rule);
    }
    return by_name;
  }();
  return table;
}

}  // namespace

int Signature::number_of(const Tensor& input, int dim) const {
  const auto found = std::ranges::find(inputs, &input, [](const auto& entry) { return entry.first; });
  return found == inputs.end() ? kMixed : found->second[dim];
}

std::optional<Signature> signature_of(const trace::Process& process, const trace::Op& op) {
  Builder builder(process, op);
  if (const auto rule = rules().find(short_name(process, op)); rule != rules().end()) {
    rule->second(builder);
  } else if (is_elementwise(process, op)) {
    elementwise(builder);
  }
  if (builder.signature.outputs.empty()) return std::nullopt;
  return std::move(builder.signature);
}

std::string_view short_name(const trace::Process& process, const trace::Op& op) {
  std::string_view name = process.operators[op.op].name;
  if (!name.starts_with("aten::")) return name;
  name = name.substr(0, name.find('.')).substr(6);
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

// PyTorch's own tag is missing on these, at least in some versions.
bool is_elementwise(const trace::Process& process, const trace::Op& op) {
  const std::string_view name = short_name(process, op);
  return (process.operators[op.op].pointwise && !is_one_of(name, {"equal", "max", "min"})) ||
         is_one_of(
             name,
             {"_to_copy",  "copy",       "clone",          "fill",         "zero",          "zeros_like",
              "ones_like", "full_like",  "empty_like",     "where",        "masked_fill",   "rsub",
              "gelu",      "silu",       "relu",           "mish",         "elu",           "celu",
              "softplus",  "leaky_relu", "hardtanh",       "hardswish",    "hardsigmoid",   "threshold",
              "complex",   "polar",      "_conj_physical", "floor_divide", "_prelu_kernel", "log_sigmoid_forward"});
}

bool draws_random_numbers(const trace::Process& process, const trace::Op& op) {
  if (short_name(process, op).starts_with("_scaled_dot_product")) return number(process, op, "dropout_p", 0) != 0;
  return process.operators[op.op].random;
}

bool uses_batch_statistics(const trace::Process& process, const trace::Op& op) {
  const std::string_view name = short_name(process, op);
  return name.find("batch_norm") != std::string_view::npos && !name.ends_with("no_training") &&
         number(process, op, "training", 1) != 0;
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

double number(const trace::Process& process, const trace::Op& op, std::string_view name, double otherwise) {
  const trace::Argument* argument = process.argument(op, name);
  if (argument == nullptr) return otherwise;
  if (argument->kind == trace::Argument::Kind::real) return argument->real;
  return argument->integers.size() == 1 ? static_cast<double>(argument->integers[0]) : otherwise;
}

}  // namespace oomless::plan::slicing

// For each operator, the dimensions that pass through it independently.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "trace/trace.h"

namespace oomless::plan::slicing {

// A number for each dimension of a tensor, as in an einsum. Position n of an output's dimension depends only on
// position n of the input dimensions with the same number.
using Dims = std::vector<int>;
constexpr int kMixed = -1;

struct Signature {
  std::vector<std::pair<const trace::Tensor*, Dims>> inputs;  // every dimension of any other input is mixed
  std::vector<Dims> outputs;                                  // any further output is of unknown make

  [[nodiscard]] int number_of(const trace::Tensor& input, int dim) const;
};

// Nothing for an operator without a rule, which mixes everything.
std::optional<Signature> signature_of(const trace::Process& process, const trace::Op& op);

// "add" for "aten::add_.Tensor"
std::string_view short_name(const trace::Process& process, const trace::Op& op);
bool is_elementwise(const trace::Process& process, const trace::Op& op);
bool draws_random_numbers(const trace::Process& process, const trace::Op& op);
bool uses_batch_statistics(const trace::Process& process, const trace::Op& op);
bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names);
// An argument that is one number, or `otherwise`.
double number(const trace::Process& process, const trace::Op& op, std::string_view name, double otherwise);

}  // namespace oomless::plan::slicing

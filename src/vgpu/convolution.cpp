#include "vgpu/convolution.h"

#include <algorithm>

namespace oomless::vgpu {
namespace {

bool channels_last(const TensorShape& tensor) { return tensor.strides[1] == 1 && tensor.sizes[1] > 1; }

// Tensor cores read channels 16 bytes at a time.
std::int64_t padded(std::int64_t channels, std::size_t item_size) {
  const auto multiple = static_cast<std::int64_t>(16 / item_size);
  return (channels + multiple - 1) / multiple * multiple;
}

// A tensor that is not already channels-last and aligned is copied into that form.
std::size_t staging_bytes(const TensorShape& tensor, bool already_channels_last) {
  const std::int64_t channels = tensor.sizes[1], wide = padded(channels, tensor.item_size);
  if (already_channels_last && wide == channels) return 0;
  return tensor.elements() / channels * wide * tensor.item_size;
}

bool is_matrix_product(const Convolution& convolution) {
  const auto one = [](std::int64_t value) { return value == 1; };
  return std::all_of(convolution.filter.sizes.begin() + 2, convolution.filter.sizes.end(), one) &&
         std::all_of(convolution.steps.begin(), convolution.steps.end(), one);
}

bool runs_on_tensor_cores(const Convolution& convolution, int capability) {
  const std::size_t item_size = convolution.input.item_size;
  const bool depthwise = convolution.filter.sizes[1] == 1 && convolution.input.sizes[1] > 1;
  return !depthwise && ((item_size == 2 && capability >= 70) || (item_size == 4 && capability >= 80));
}

std::size_t tensor_core_workspace(const Convolution& convolution) {
  // A 1 x 1 convolution is a matrix product, which reads either layout in place.
  if (is_matrix_product(convolution) && convolution.pass != Convolution::Pass::backward_filter) return 0;
  const bool in_place = channels_last(convolution.input) || channels_last(convolution.output);
  // TF32's two-dimensional forward kernels write either layout themselves.
  const bool direct_output = convolution.pass == Convolution::Pass::forward && convolution.input.item_size == 4 &&
                             convolution.input.sizes.size() == 4;
  return staging_bytes(convolution.input, in_place) +
         (direct_output ? 0 : staging_bytes(convolution.output, in_place)) +
         staging_bytes(convolution.filter, in_place);
}

}  // namespace

std::size_t TensorShape::elements() const {
  std::size_t count = 1;
  for (const std::int64_t size : sizes) count *= size;
  return count;
}

std::vector<Engine> engines_for(const Convolution& convolution, int capability) {
  std::vector<Engine> engines;
  if (runs_on_tensor_cores(convolution, capability)) engines.push_back({tensor_core_workspace(convolution), true});
  engines.push_back({});
  return engines;
}

}  // namespace oomless::vgpu

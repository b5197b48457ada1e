// How much scratch memory cuDNN's first choice of engine wants. docs/accuracy.md gives the evidence.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace oomless::vgpu {

struct TensorShape {
  std::vector<std::int64_t> sizes, strides;  // N, C, then space; a filter is K, C per group, then space
  std::size_t item_size = 4;

  [[nodiscard]] std::size_t elements() const;
};

struct Convolution {
  enum class Pass : std::uint8_t { forward, backward_data, backward_filter };
  Pass pass = Pass::forward;
  TensorShape input, filter, output;  // as in the forward pass; a transposed convolution swaps the passes
  std::vector<std::int64_t> steps;
};

struct Engine {
  std::size_t workspace = 0;
  bool tensor_cores = false;
};

// Best first. The last needs no workspace, so that running short of one is never a failure.
std::vector<Engine> engines_for(const Convolution& convolution, int capability);

}  // namespace oomless::vgpu

#pragma once

#include <cstddef>
#include <cstdint>

namespace oomless::vgpu {

enum CudnnConstant : int {
#define CONSTANT(name, value) name = (value),
#include "vgpu/cudnn_backend.def"
#undef CONSTANT
};

inline std::size_t cudnn_item_size(std::int64_t type) {
  return type == DATA_DOUBLE ? 8 : type == DATA_HALF || type == DATA_BFLOAT16 ? 2 : 4;
}

}  // namespace oomless::vgpu

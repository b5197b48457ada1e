#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "record/contents.h"

namespace oomless::record {

struct Dtype {
  std::string name;
  int item_size = 1;
  bool floating = false;
  std::uint64_t guess = 0;  // the bytes of the value that stands for an unknown element
};

struct Tensor {
  Address address = 0;
  const Dtype* dtype = nullptr;  // null for None, and for a tensor without plain storage
  std::vector<std::int64_t> shape, strides;
  bool on_device = false, requires_grad = false;

  [[nodiscard]] std::size_t elements() const {
    std::size_t count = 1;
    for (const std::int64_t extent : shape) count *= extent;
    return count;
  }
  [[nodiscard]] std::size_t bytes() const { return dtype ? elements() * dtype->item_size : 0; }
};

}  // namespace oomless::record

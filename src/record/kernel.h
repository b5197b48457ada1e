#pragma once

#include "record/python.h"

namespace oomless::record {

// The agent registers these with PyTorch's dispatcher, one for each operator.
enum class KernelScope : std::uint8_t {
  device,  // on the CUDA key
  host,    // on the CPU key
  any,     // on BackendSelect, which every backend passes, and without dispatch keys
};

// A Python callable that records a call of the operator and passes it on to `original`.
python::Object make_kernel(const python::Object& operator_name, const python::Object& original, KernelScope scope);

}  // namespace oomless::record

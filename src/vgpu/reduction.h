// NCCL's arithmetic, on the host.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace oomless::vgpu {

// ncclDataType_t and ncclRedOp_t
enum class DataType : int { int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16 };
enum class Reduction : int { sum, product, maximum, minimum, average };

std::size_t size_of(DataType type);
bool is_floating(DataType type);
double read_number(const void* address, DataType type);
// Combines equally long arrays in order, and multiplies floating results by `scale`.
std::string reduce(const std::vector<const std::string*>& parts, DataType type, Reduction reduction, double scale);

}  // namespace oomless::vgpu

#include <gtest/gtest.h>

#include <cstring>

#include "vgpu/convolution.h"
#include "vgpu/reduction.h"

namespace oomless::vgpu {
namespace {

TensorShape contiguous(std::vector<std::int64_t> sizes, std::size_t item_size) {
  std::vector<std::int64_t> strides(sizes.size(), 1);
  for (std::size_t axis = sizes.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * sizes[axis];
  return {std::move(sizes), strides, item_size};
}

Convolution square(std::int64_t channels, std::int64_t per_group, std::size_t item_size) {
  const TensorShape picture = contiguous({1, channels, 2048, 1024}, item_size);
  return {Convolution::Pass::forward, picture, contiguous({channels, per_group, 3, 3}, item_size), picture, {1, 1}};
}

TEST(Convolution, TensorCoresStageInputOutputAndWeights) {
  const std::vector<Engine> engines = engines_for(square(256, 256, 2), 80);
  EXPECT_EQ(engines.front().workspace, (std::size_t{2} << 30) + 256 * 256 * 9 * 2);
  EXPECT_EQ(engines.back().workspace, 0);
  EXPECT_FALSE(engines.back().tensor_cores);
}

TEST(Convolution, Tf32ForwardStagesNoOutput) {
  EXPECT_EQ(engines_for(square(256, 256, 4), 89).front().workspace, (std::size_t{2} << 30) + 256 * 256 * 9 * 4);
}

TEST(Convolution, OtherEnginesNeedNothing) {
  EXPECT_EQ(engines_for(square(256, 256, 4), 75).front().workspace, 0) << "no TF32 before Ampere";
  EXPECT_EQ(engines_for(square(256, 256, 2), 61).front().workspace, 0) << "no tensor cores";
  EXPECT_EQ(engines_for(square(256, 1, 2), 80).front().workspace, 0) << "depthwise";
}

template <class T>
T reduced(T left, T right, DataType type, Reduction reduction) {
  const std::string one(reinterpret_cast<char*>(&left), sizeof(T)), other(reinterpret_cast<char*>(&right), sizeof(T));
  std::memcpy(&left, reduce({&one, &other}, type, reduction, 1).data(), sizeof(T));
  return left;
}

TEST(Reduction, CombinesEachType) {
  EXPECT_EQ(reduced<std::int64_t>(-3, 5, DataType::int64, Reduction::minimum), -3);
  EXPECT_EQ(reduced(1.0F, 2.0F, DataType::float32, Reduction::average), 1.5F);
  EXPECT_EQ(reduced<std::uint16_t>(0x3c00, 0xc200, DataType::float16, Reduction::sum), 0xc000);   // 1 - 3
  EXPECT_EQ(reduced<std::uint16_t>(0x3f80, 0x4000, DataType::bfloat16, Reduction::sum), 0x4040);  // 1 + 2
}

TEST(Reduction, EveryFiniteHalfSurvivesAddingZero) {
  for (std::uint16_t bits = 0; bits < 0x7c00; ++bits) {
    ASSERT_EQ(reduced<std::uint16_t>(bits, 0, DataType::float16, Reduction::sum), bits);
  }
}

}  // namespace
}  // namespace oomless::vgpu

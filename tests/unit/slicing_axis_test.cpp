#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "plan/slicing/axis.h"

namespace oomless::plan::slicing {
namespace {

trace::Layout floats(std::vector<std::int64_t> shape, std::vector<std::int64_t> strides) {
  return {"float32", 4, std::move(shape), std::move(strides)};
}

// The middle dimension of a dense 2 x 6 x 8 tensor.
constexpr Stripes kMiddle{0, 32, 192};

TEST(SlicingAxis, IsFoundAfterTransposingAndMerging) {
  EXPECT_EQ(stripes_of(floats({2, 6, 8}, {48, 8, 1}), 0, {1}, 6), kMiddle);
  EXPECT_EQ(axis_of(floats({8, 2, 6}, {1, 48, 8}), 0, kMiddle, 6).value_or(Axis{}).dim, 2);
  const Axis merged = axis_of(floats({24, 4}, {4, 1}), 0, kMiddle, 6).value_or(Axis{});
  EXPECT_EQ(std::tuple(merged.dim, merged.outer, merged.inner), std::tuple(0, 2, 2));
  EXPECT_TRUE(axis_of(floats({2, 6, 4}, {48, 8, 1}), 16, kMiddle, 6));
}

TEST(SlicingAxis, IsLostByTakingOrSplittingPositions) {
  EXPECT_FALSE(axis_of(floats({2, 5, 8}, {48, 8, 1}), 32, kMiddle, 6));
  EXPECT_FALSE(axis_of(floats({2, 8}, {48, 1}), 0, kMiddle, 6));
  EXPECT_FALSE(axis_of(floats({2, 2, 3, 8}, {48, 24, 8, 1}), 0, kMiddle, 6));
  EXPECT_FALSE(axis_of(floats({2, 8, 6}, {48, 6, 1}), 0, kMiddle, 6));
}

TEST(SlicingAxis, AnArgumentMayBePartOfItsBlock) {
  EXPECT_TRUE(stripes_of(floats({2, 5, 8}, {48, 8, 1}), 32, {1}, 5));
  EXPECT_FALSE(stripes_of(floats({2, 6, 8}, {48, 0, 1}), 0, {1}, 6));
}

TEST(SlicingAxis, EveryAnswerAgreesWithTheAddressOfEveryElement) {
  std::mt19937 chance(1);
  const auto one_of = [&](const std::vector<std::int64_t>& values) { return values[chance() % values.size()]; };
  int found = 0;
  for (int round = 0; round < 20000; ++round) {
    trace::Layout layout = floats({}, {});
    for (int dim = 0; dim < 3; ++dim) {
      layout.shape.push_back(one_of({1, 2, 3, 4, 6, 12}));
      layout.strides.push_back(one_of({0, 1, 2, 3, 4, 8, 16, 48, 96}));
    }
    const Bytes offset = 4 * one_of({0, 0, 1, 4, 8, 48});
    const std::optional<Axis> axis = axis_of(layout, offset, kMiddle, 6);
    if (!axis) continue;
    ++found;
    for (std::int64_t element = 0; element < layout.elements(); ++element) {
      Bytes address = offset;
      std::int64_t position = 0;
      for (std::int64_t dim = 0, rest = element; dim < 3; rest /= layout.shape[dim++]) {
        address += rest % layout.shape[dim] * layout.strides[dim] * 4;
        if (dim == axis->dim) position = rest % layout.shape[dim] / axis->inner % 6;
      }
      ASSERT_EQ(address % kMiddle.wrap / kMiddle.period, position);
    }
  }
  EXPECT_GT(found, 200);
}

}  // namespace
}  // namespace oomless::plan::slicing

#include <gtest/gtest.h>

#include <random>

#include "allocator/caching_allocator.h"

namespace oomless::allocator {
namespace {

using Kind = Request::Kind;

TEST(Allocator, SegmentsFollowTheRequest) {
  const std::vector<std::pair<Bytes, Bytes>> reserved_for{{1, 2 * kMiB}, {kMiB + 1, 20 * kMiB}, {11 * kMiB, 12 * kMiB}};
  for (const auto& [requested, reserved] : reserved_for) {
    EXPECT_EQ(replay({{Kind::allocate, 0, requested}}, {}).peak_reserved, reserved);
  }
}

TEST(Allocator, FreesItsCacheBeforeItRefuses) {
  const std::vector<Request> requests{{Kind::allocate, 0, 60 * kMiB}, {Kind::free, 0}, {Kind::allocate, 1, 80 * kMiB}};
  EXPECT_EQ(replay(requests, {}).peak_reserved, 140 * kMiB);
  EXPECT_FALSE(replay(requests, {}, 80 * kMiB).refusal);
  EXPECT_EQ(required_capacity(requests, {}, 0), 80 * kMiB);
}

TEST(Allocator, ASplitSegmentCannotBeFreedUnlessItExpands) {
  const std::vector<Request> requests{{Kind::allocate, 0, 200 * kMiB},
                                      {Kind::free, 0},
                                      {Kind::allocate, 1, 20 * kMiB},
                                      {Kind::allocate, 2, 200 * kMiB}};
  EXPECT_EQ(required_capacity(requests, {}, 0), 400 * kMiB);
  EXPECT_EQ(required_capacity(requests, Settings::parse("expandable_segments:True"), 0), 220 * kMiB);
  EXPECT_EQ(required_capacity(requests, Settings::parse("max_split_size_mb:128"), 0), 220 * kMiB);
}

TEST(Allocator, AWorkspaceIsNeverRequired) {
  const std::vector<Request> requests{
      {Kind::outside, 0, 100 * kMiB}, {Kind::allocate, 0, 40 * kMiB}, {Kind::workspace, 0, kGiB}};
  EXPECT_EQ(replay(requests, {}).peak_allocated, kGiB + 40 * kMiB);
  EXPECT_EQ(required_capacity(requests, {}, 0), 140 * kMiB);
}

TEST(Allocator, ReadsItsSettings) {
  const Settings settings =
      Settings::parse(" roundup_power2_divisions:[256:1, 512:2,>:4], expandable_segments:True,x:1,");
  EXPECT_TRUE(settings.expandable_segments);
  EXPECT_EQ(settings.roundup_divisions, (std::vector{1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 4, 4, 4, 4, 4, 4}));
}

TEST(Allocator, TheRequiredCapacityFitsAndThreePercentLessDoesNot) {
  std::mt19937 random(3);
  for (int round = 0; round < 40; ++round) {
    std::vector<Request> requests;
    for (trace::Id block = 0; block < 80; ++block) {
      requests.push_back({Kind::allocate, block, static_cast<Bytes>(random() % (kMiB << random() % 9)) + 1});
      requests.push_back({Kind::free, static_cast<trace::Id>(random() % (block + 1))});
    }
    const Settings settings{.expandable_segments = round % 2 == 1};
    const Bytes required = required_capacity(requests, settings, 0);
    EXPECT_FALSE(replay(requests, settings, required).refusal);
    EXPECT_TRUE(replay(requests, settings, static_cast<Bytes>(0.97 * static_cast<double>(required))).refusal);
  }
}

}  // namespace
}  // namespace oomless::allocator

#include "verify/exercise.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace oomless::verify {
namespace {

using EventKind = plan::Event::Kind;

const plan::Plan kPlan{.fixes = {{"recompute", "Net.blocks.{0..1}"}, {"attention_rows", "Net.head"}}};

TEST(Exercises, EachModuleCountsByItsOwnEvents) {
  const auto exercises = exercises_of(kPlan, {{EventKind::acted, "recompute", "Net.blocks.1"},
                                              {EventKind::gave_way, "recompute", "Net.blocks.0", "it is compiled"}});
  ASSERT_EQ(exercises.size(), 3);
  EXPECT_FALSE(exercises[0].tested());
  EXPECT_EQ(exercises[0].gave_way, "it is compiled");
  EXPECT_TRUE(exercises[1].tested());
  EXPECT_FALSE(exercises[2].tested());
}

TEST(Exercises, OneSliceIsNoTest) {
  const plan::Event one{.fix = "attention_rows", .target = "Net.head", .slices = 1},
      two{.fix = "attention_rows", .target = "Net.head", .slices = 2};
  EXPECT_TRUE(needs_scaling_down(kPlan, {one}));
  EXPECT_FALSE(needs_scaling_down(kPlan, {two})) << "recompute has no threshold to lower";
  EXPECT_TRUE(exercises_of(kPlan, {one}, {two})[2].scaled_down);
  EXPECT_FALSE(exercises_of(kPlan, {two}, {two})[2].scaled_down);
}

TEST(Exercises, OnlyAStopIsAnError) {
  EXPECT_NO_THROW(require_none_stopped({{EventKind::gave_way, "recompute", "Net"}}));
  EXPECT_THAT(
      [] {
        require_none_stopped({{EventKind::stopped, "recompute", "Net.trunk", "there is no such module"}});
      },
      testing::ThrowsMessage<UserError>(testing::HasSubstr("recompute on Net.trunk: there is no such module")));
}

}  // namespace
}  // namespace oomless::verify

#include <gtest/gtest.h>

#include <random>

#include "record/contents.h"
#include "record/stop_rule.h"

namespace oomless::record {
namespace {

TEST(Contents, AgreesWithAMapOfEveryByte) {
  constexpr Address kSize = 96;
  std::mt19937 random(1);
  Contents contents(Truth::unknown);
  std::vector<Content> bytes(kSize);
  for (int round = 0; round < 2000; ++round) {
    const Address begin = random() % kSize, length = random() % (kSize - begin + 1);
    const Content content{static_cast<Truth>(random() % 3), static_cast<std::uint8_t>(random() % 2)};
    contents.set(begin, length, content);
    std::fill_n(bytes.begin() + begin, length, content);

    Address at = random() % kSize;
    const Address end = at + random() % (kSize - at + 1);
    contents.visit(at, end - at, [&](Address from, std::size_t count, const Content& seen) {
      ASSERT_EQ(from, at);
      for (; at < from + count; ++at) ASSERT_EQ(bytes[at], seen);
    });
    ASSERT_EQ(at, end);
  }
}

// The step after which the rule stops a run whose step n (from 1) is `describe(n)`.
template <class Describe>
int last_step(StopRule::Settings settings, int accumulation, Describe describe) {
  StopRule rule(settings);
  for (int step = 1; step < 1000; ++step) {
    for (int pass = 0; pass < accumulation; ++pass) EXPECT_FALSE(rule.backward_ended());
    if (rule.step_ended(describe(step))) return step;
  }
  return -1;
}

StopRule::Step alike(int step) { return {step == 1 ? 7U : 1U, 100, step == 1 ? 0 : 50}; }

TEST(StopRule, WaitsForThreeStepsAndTwelveBackwardPasses) {
  EXPECT_EQ(last_step({}, 1, alike), 12);
  EXPECT_EQ(last_step({}, 3, alike), 4);
  EXPECT_EQ(last_step({}, 64, alike), 3);
}

TEST(StopRule, WaitsTwentyQuietStepsWhenShapesVary) {
  const auto varying = [](int step) { return StopRule::Step{step % 3U, step < 6 ? 100 : 300, 50}; };
  EXPECT_EQ(last_step({}, 1, varying), 26);
  EXPECT_EQ(last_step({}, 1, [](int step) { return StopRule::Step{step % 3U, step, 50}; }), 200);
}

TEST(StopRule, RunsOnToMeasureGrowth) {
  EXPECT_EQ(last_step({}, 64, [](int step) { return StopRule::Step{1, step, step}; }), 9);
}

TEST(StopRule, ObeysStepsAndUntil) {
  EXPECT_EQ(last_step({.steps = 2}, 1, alike), 2);
  EXPECT_EQ(last_step({.until = trace::Phase::save}, 1, alike), -1);

  StopRule rule({.steps = 1, .until = trace::Phase::validation});
  rule.entered(trace::Phase::validation);
  EXPECT_FALSE(rule.step_ended(alike(1))) << "a sanity check before the first step does not count";
  rule.entered(trace::Phase::validation);
  EXPECT_TRUE(rule.step_ended(alike(2)));
}

TEST(StopRule, StepsDoesNotCutInferenceShort) {
  StopRule rule({.steps = 1});
  EXPECT_FALSE(rule.pass_ended(true, false));
  EXPECT_FALSE(rule.pass_ended(false, false));
}

TEST(StopRule, OutlastsASamplerOfAThousandSteps) {
  StopRule rule({});
  int passes = 1;
  while (!rule.pass_ended(passes == 1, false)) ++passes;
  EXPECT_EQ(passes, 1201);
}

}  // namespace
}  // namespace oomless::record

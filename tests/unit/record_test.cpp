#include <gtest/gtest.h>

#include <random>

#include "record/contents.h"
#include "record/growth.h"
#include "record/pace.h"
#include "record/splice.h"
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
  settings.quick = true;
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
  StopRule rule({.quick = true});
  int passes = 1;
  while (!rule.pass_ended(passes == 1, false)) ++passes;
  EXPECT_EQ(passes, 1201);
}

TEST(StopRule, LooksAheadUntilItsWorkIsDone) {
  const auto last_with = [](StopRule::Settings settings, std::int64_t work_a_step) {
    StopRule rule(settings);
    do {
      rule.add_work(work_a_step);
      rule.backward_ended();
    } while (!rule.step_ended(alike(rule.steps() + 1)));
    return rule.steps();
  };
  EXPECT_GT(last_with({}, 80), 10'000);
  EXPECT_EQ(last_with({}, 4000), 512) << "the bound comes at step 298, and many scripts save at 500";
  EXPECT_EQ(last_with({}, 5000), 248) << "that is too far";
  EXPECT_EQ(last_with({.work = 10'000}, 100), 100);
  EXPECT_EQ(last_with({.work = 30'000}, 100), 300) << "a bound that was asked for holds";
  EXPECT_EQ(last_with({.until = trace::Phase::save, .work = 10'000}, 100), 100) << "--until has the same bound";
  EXPECT_EQ(last_with({.work = 1}, 100), 12) << "never less than a quick check";
  EXPECT_EQ(last_with({.work = 10'000, .last_step = 150}, 100), 150) << "an earlier run got so far";
}

TEST(StopRule, EndsACostlyRunThatIsOutOfMemoryOnceItHasSettled) {
  const auto last_with = [](std::int64_t work_a_step, int failing_step, int leak = 0) {
    StopRule rule({.work = 3'000'000});
    do {
      if (rule.steps() + 1 == failing_step) rule.will_not_do();
      rule.add_work(work_a_step);
      rule.backward_ended();
    } while (!rule.step_ended({1, 100, 50 + leak * rule.steps()}));
    return rule.steps();
  };
  EXPECT_EQ(last_with(10'000, 1), 12);
  EXPECT_EQ(last_with(10'000, 70), 70);
  EXPECT_EQ(last_with(10'000, 0), 300) << "it fits";
  EXPECT_EQ(last_with(1000, 1), 3000) << "it is cheap";
  EXPECT_EQ(last_with(10'000, 1, 8), 300) << "it grows";
}

template <class Floor>
std::optional<std::int64_t> growth_of(Floor floor) {
  std::vector<std::int64_t> floors(1200);
  for (int step = 0; step < std::ssize(floors); ++step) floors[step] = floor(step);
  return lasting_growth(floors);
}

TEST(Growth, IsALeakHoweverPeriodic) {
  EXPECT_EQ(growth_of([](int step) { return 7 * step; }), 7);
  EXPECT_EQ(growth_of([](int step) { return step / 50 * 500; }), 10);
  EXPECT_EQ(growth_of([](int step) { return step / 200 * 2000; }), 10);
  EXPECT_EQ(growth_of([](int step) { return 10 * step + step % 2 * 5000; }), 10);
}

TEST(Growth, IsNoPoolOrSumThatIsReset) {
  for (const int size : {50, 500, 1000})
    EXPECT_FALSE(growth_of([&](int step) { return std::min(step, size); })) << size;
  for (const int period : {7, 100, 700, 1100})
    EXPECT_FALSE(growth_of([&](int step) { return step % period; })) << period;
  EXPECT_FALSE(growth_of([](int step) { return step < 600 ? 0 : 1000; })) << "one late jump";
}

constexpr std::int64_t kPeak = 1 << 30;

// A pace that has recorded signature 1 with half of the peak in use, and is passing over the third step.
Pace passing_pace(Pace::Settings settings = {true}) {
  Pace pace(std::move(settings));
  pace.set_scale(kPeak, kPeak);
  for (int step = 0; step < 2; ++step) {
    pace.saw(1, kPeak / 2, Pace::Kind::training);
    pace.step_ended(true);
  }
  return pace;
}

TEST(Pace, RecordsWhatIsNewAndTheStepAfter) {
  Pace pace = passing_pace();
  EXPECT_FALSE(pace.saw(1, kPeak / 2, Pace::Kind::training));
  EXPECT_EQ(pace.mode(), Pace::Mode::over_steps);
  EXPECT_TRUE(pace.saw(2, 0, Pace::Kind::other));
  EXPECT_EQ(pace.mode(), Pace::Mode::in_full);
  pace.step_ended(true);
  EXPECT_EQ(pace.mode(), Pace::Mode::in_full);
  pace.step_ended(true);
  EXPECT_EQ(pace.mode(), Pace::Mode::over_steps);
}

TEST(Pace, RecordsTheSameWorkAgainWithMoreInUse) {
  Pace pace = passing_pace();
  EXPECT_FALSE(pace.saw(1, kPeak / 2 + kPeak / 1000, Pace::Kind::training));
  EXPECT_TRUE(pace.saw(1, kPeak / 2 + kPeak / 100, Pace::Kind::training));
}

TEST(Pace, RecordsTheStepsThatAreAskedFor) {
  EXPECT_EQ(passing_pace({.enabled = true, .full_steps = {3}}).mode(), Pace::Mode::in_full);
  EXPECT_EQ(passing_pace({.enabled = false}).mode(), Pace::Mode::in_full);
}

TEST(Pace, RecordsAStepNowAndThenUnlessAnEarlierRunHas) {
  const auto steps_in_full = [](bool refreshes) {
    std::vector<std::int64_t> steps;
    for (Pace pace = passing_pace({.enabled = true, .refreshes = refreshes}); pace.position().step < 300;) {
      pace.step_ended(true);
      if (pace.mode() == Pace::Mode::in_full) steps.push_back(pace.position().step);
    }
    return steps;
  };
  EXPECT_EQ(steps_in_full(true), (std::vector<std::int64_t>{64, 128, 256}));
  EXPECT_EQ(steps_in_full(false), std::vector<std::int64_t>{});
}

TEST(Splice, GivesANewerBlockThePlaceOfItsCounterpart) {
  Block loss{.requested = 4, .frame = 7}, stand_in{.requested = 512, .frame = 9}, kept{.requested = 64, .frame = 7};
  const std::vector<Block> gone = splice({{.id = 1, .requested = 4, .frame = 7},
                                          {.id = 2, .requested = 512, .frame = 8},
                                          {.id = 3, .requested = 64, .role = trace::Role::weights, .frame = 1}},
                                         {&loss, &stand_in, &kept});
  EXPECT_EQ(std::tuple(loss.id, stand_in.id, kept.id), std::tuple(1, 2, kNone));
  ASSERT_EQ(gone.size(), 1U);
  EXPECT_EQ(gone[0].id, 3);
}

}  // namespace
}  // namespace oomless::record

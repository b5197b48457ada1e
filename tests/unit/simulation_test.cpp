#include "timeline/simulation.h"

#include <gmock/gmock.h>

#include "issuing.h"

namespace oomless::timeline {
namespace {

using trace::Event;

// A copy takes 10 ms, and so does a kernel that reads one block.
class Simulated : public testing::Test, public Issuing {
 protected:
  StepTime step() const { return simulate(process, 0, card, false).value().time; }
  double milliseconds() const { return std::round(1e3 * step().seconds); }

  // Eight layers, each uploaded while the one before is computed.
  void prefetching_step(bool stalls) {
    upload(kUp, slots[0]);
    for (int layer = 0; layer < 8; ++layer) {
      wait_stream(kMain, kUp);
      wait_stream(kUp, kMain);
      if (layer < 7) upload(kUp, slots[1 - layer % 2]);
      if (stalls && layer == 3) synchronize();
      read(kMain, slots[layer % 2]);
    }
    end_step();
  }

  Card card{.fp32_tflops = 1, .memory_gb_per_s = 15, .pcie_generation = 3};
  const std::array<Id, 2> slots{allocate(0), allocate(1)};
  const Id x = slots[0];
};

TEST_F(Simulated, PrefetchingHidesAllButTheFirstUpload) {
  prefetching_step(false);
  EXPECT_EQ(milliseconds(), 90);
  EXPECT_NEAR(step().compute_seconds, 0.08, 1e-9);
  EXPECT_EQ(step().uploaded, 8 * kSize);
  EXPECT_EQ(step().downloaded, 0);
}

TEST_F(Simulated, APlantedStallCostsWhatItStopsFromOverlapping) {
  prefetching_step(true);
  EXPECT_EQ(milliseconds(), 100);
}

TEST_F(Simulated, TheLinkFollowsTheCardsLanesAndGeneration) {
  upload(kMain, x);
  end_step();
  card.pcie_lanes = 4;
  EXPECT_EQ(milliseconds(), 40);
  card.pcie_generation = 4;
  EXPECT_EQ(milliseconds(), 20);
}

TEST_F(Simulated, TheSchedulerDelaysAStepOnlyWhileTheCardIsIdle) {
  by_plan = true;
  prefetching_step(false);
  EXPECT_NEAR(step().scheduler_delay_seconds, step().scheduler_seconds / 8, 5e-6);
}

TEST_F(Simulated, CopiesForAStepThatIsFollowedOperatorByOperatorCostTheHostMore) {
  by_plan = true;
  phase = trace::Phase::optimizer;
  const auto seconds_after = [&](trace::Argument::Kind kind) {
    process.ops[write(kMain, x)].arguments[0].kind = kind;
    for (int count = 0; count < 8; ++count) upload(kUp, x);
    end_step();
    return step().scheduler_seconds;
  };
  const double in_groups = seconds_after(trace::Argument::Kind::tensors);
  EXPECT_GT(seconds_after(trace::Argument::Kind::tensor), 1.5 * in_groups);
}

TEST_F(Simulated, ATinyUploadDoesNotWaitForTheCopyEngine) {
  trace::Operand table = pinned(1);
  table.bytes = 16;
  upload(kUp, slots[1]);
  upload(kMain, x, table);
  read(kMain, x);
  end_step();
  EXPECT_EQ(milliseconds(), 10);
}

TEST_F(Simulated, TheTwoDirectionsOverlapButTwoUploadsDoNot) {
  upload(kUp, x);
  download(kDown, x);
  upload(kMain, x);
  end_step();
  EXPECT_EQ(milliseconds(), 20);
}

TEST_F(Simulated, ACopyThatWaitsDoesNotHoldUpAnotherStreams) {
  for (int count = 0; count < 3; ++count) read(kMain, x);
  upload(kMain, x);
  upload(kUp, x);
  upload(kUp, x);
  end_step();
  EXPECT_EQ(milliseconds(), 40);
}

TEST_F(Simulated, PageableMemoryIsSlowerAndHoldsUpTheHost) {
  upload(kUp, x, pageable());
  read(kMain, x);
  end_step();
  EXPECT_EQ(milliseconds(), 22);
}

TEST_F(Simulated, AKernelOnMappedMemoryIsBoundByTheLink) {
  const Id op = read(kMain, x);
  for (const int slot : {0, 1, 2})
    call({.request = Request::mapped_access, .stream = kMain, .op = op, .source = pinned(slot)});
  call({.request = Request::mapped_access, .stream = kMain, .op = op, .target = pinned()});
  read(kMain, x);
  end_step();
  EXPECT_EQ(milliseconds(), 40);
  EXPECT_EQ(step().uploaded, 3 * kSize);
  EXPECT_EQ(step().downloaded, kSize);
}

TEST_F(Simulated, ACopyFromMappedMemoryIsPricedOnce) {
  upload(kMain, x);
  call({.request = Request::mapped_access, .stream = kMain, .op = 0, .source = pinned()});
  end_step();
  EXPECT_EQ(milliseconds(), 10);
  EXPECT_EQ(step().uploaded, kSize);
}

TEST_F(Simulated, SmallKernelsAreBoundByTheHostOnceItsQueueIsFull) {
  process.layouts.push_back({"uint8", 1, {1}, {1}});
  for (int count = 0; count < 20; ++count) read(kMain, x);
  for (int count = 0; count < 11'000; ++count) kernel(kMain, {x, 1}, {x, 1});
  end_step();
  EXPECT_EQ(milliseconds(), 300);
}

TEST_F(Simulated, TheStepIsAUsualOne) {
  for (const int kernels : {9, 2, 7, 3, 1, 8}) {
    phase = kernels == 1 ? trace::Phase::validation : trace::Phase::forward;
    for (int count = 0; count < kernels; ++count) read(kMain, x);
    if (kernels == 8) pass_over(0, 0);
    end_step();
  }
  EXPECT_EQ(step().number, 4);
  EXPECT_EQ(milliseconds(), 30);
}

TEST_F(Simulated, PassesThatWerePassedOverCountAsTheLastRecordedOne) {
  for (const int kernels : {3, 2}) {
    for (int count = 0; count < kernels; ++count) read(kMain, x);
    event(Event::Kind::backward_end, kNone);
  }
  pass_over(0, 10);
  read(kMain, x);
  end_step();
  EXPECT_EQ(milliseconds(), 260);
}

TEST_F(Simulated, SpansOfALaneNeverOverlapAndAddUpToItsTime) {
  read(kMain, x);
  upload(kMain, x);
  upload(kUp, x, {trace::Memory::pinned, kNone, kNone, 0, 3 * kSize});
  end_step();
  std::vector<Span> spans = simulate(process, 0, card, true).value().spans;
  std::erase_if(spans, [](const Span& span) { return span.lane != Lane::upload; });
  std::ranges::sort(spans, {}, &Span::begin);
  ASSERT_EQ(spans.size(), 3);
  EXPECT_LE(spans[0].end, spans[1].begin);
  EXPECT_LE(spans[1].end, spans[2].begin);
  EXPECT_NEAR(spans[2].end - spans[0].begin, step().upload_seconds, 1e-9);
}

TEST_F(Simulated, AConvolutionWithoutItsWorkspaceLosesItsTensorCores) {
  card = {.capability = 80, .fp32_tflops = 10, .fp16_tensor_tflops = 100, .memory_gb_per_s = 1000};
  process.layouts = {{"float16", 2, {8, 256, 64, 64}, {1, 1, 1, 1}}, {"float16", 2, {256, 256, 3, 3}, {1, 1, 1, 1}}};
  process.operators[0] = {"aten::convolution", {"input", "weight"}};
  const auto convolve = [&](bool has_room) {
    process.ops[kernel(kMain, {x, 0}, {x, 1})].outputs = {{x, 0}};
    if (has_room) process.blocks[allocate(2)].optional = true;
    process.events[event(Event::Kind::workspace, 0)].bytes = kMiB;
    end_step();
  };
  const double flops = 2.0 * 8 * 256 * 64 * 64 * 256 * 9;
  convolve(true);
  EXPECT_NEAR(step().compute_seconds, flops / 65e12, 1e-9);
  EXPECT_EQ(step().largest_starved, 0);
  convolve(false);
  EXPECT_NEAR(step().compute_seconds, flops / 8e12, 1e-9);
  EXPECT_EQ(step().largest_starved, kMiB);
  process.failures.emplace_back();
  EXPECT_EQ(step().starved_seconds, 0);
}

TEST_F(Simulated, AHostThatRunsAheadPinsMoreThanTheDryRun) {
  by_plan = true;
  for (int count = 0; count < 12; ++count) {
    if (count % 3 == 0) synchronize();
    call({.request = Request::hand_out_pinned, .target = pinned()});
    download(kDown, x);
  }
  end_step();
  EXPECT_EQ(simulate(process, 0, card, false).value().more_pinned, 2 * 128 * kMiB);
}

TEST_F(Simulated, ThereIsNoStepUntilOneEnds) {
  read(kMain, x);
  EXPECT_FALSE(simulate(process, 0, card, false));
}

}  // namespace
}  // namespace oomless::timeline

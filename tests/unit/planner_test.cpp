#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <utility>

#include "plan/registry.h"
#include "plan/search/search.h"

namespace oomless::plan {
namespace {

using trace::Event;
using trace::Phase;

constexpr std::int64_t kRows = 4096, kWidth = 1024;
constexpr Bytes kActivation = kRows * kWidth * 4;
constexpr int kBlocks = 8, kLayers = 4;

// One training pass through blocks of square matrix products, each of which saves its input.
class Chain {
 public:
  Chain() {
    process.layouts = {{"float32", 4, {kRows, kWidth}, {kWidth, 1}}, {"float32", 4, {kWidth, kWidth}, {kWidth, 1}}};
    process.operators = {{"aten::mm", {"self", "mat2"}}};
    process.modules = {{"Net", "Net"}};
    event(Event::Kind::phase, kNone);
    Id x = allocate(kNone);
    const Id root = begin_call(0, kNone, x);
    for (int block = 0; block < kBlocks; ++block) {
      process.modules.push_back({fmt::format("Net.{}", block), "Block", 0});
      const Id call = begin_call(block + 1, root, x);
      for (int layer = 0; layer < kLayers; ++layer) x = multiply(x, call, kNone);
      end_call(call, x);
    }
    end_call(root, x);
    release(x);
    phase_ = Phase::backward;
    x = allocate(kNone);
    for (Id forward = kBlocks * kLayers; forward-- > 0;) {
      const Id gradient = std::exchange(x, multiply(x, kNone, forward));
      release(gradient);
      release(process.ops[forward].saved[0]);
    }
    release(x);
    event(Event::Kind::backward_end, kNone);
  }

  // A block that is there for a moment.
  Id visit(Bytes bytes) {
    const Id block = allocate(kNone);
    process.blocks[block].requested = process.blocks[block].size = bytes;
    release(block);
    return block;
  }

  trace::Process process;

 private:
  Id event(Event::Kind kind, Id index) {
    process.events.push_back({.kind = kind, .phase = phase_, .index = index});
    return static_cast<Id>(process.events.size() - 1);
  }
  Id allocate(Id op) {
    const auto id = static_cast<Id>(process.blocks.size());
    process.blocks.push_back(
        {.requested = kActivation, .size = kActivation, .allocated = event(Event::Kind::allocate, id), .op = op});
    return id;
  }
  void release(Id block) { process.blocks[block].freed = event(Event::Kind::free, block); }
  Id multiply(Id input, Id call, Id forward) {
    const auto id = static_cast<Id>(process.ops.size());
    trace::Op op{.op = 0, .event = event(Event::Kind::op, id), .call = call, .forward = forward};
    op.arguments = {{trace::Argument::Kind::tensor, {{input, 0}}}, {trace::Argument::Kind::tensor, {{kNone, 1}}}};
    op.outputs = {{allocate(id), 0}};
    if (forward == kNone) op.saved = {input};
    return process.ops.emplace_back(op).outputs[0].block;
  }
  Id begin_call(Id module, Id parent, Id input) {
    const auto id = static_cast<Id>(process.calls.size());
    process.calls.push_back({.module = module,
                             .parent = parent,
                             .begin = event(Event::Kind::call_begin, id),
                             .first_op = static_cast<Id>(process.ops.size()),
                             .inputs = {{"0", {{input, 0}}}},
                             .grad_enabled = true});
    return id;
  }
  void end_call(Id call, Id output) {
    process.calls[call].end = event(Event::Kind::call_end, call);
    process.calls[call].end_op = static_cast<Id>(process.ops.size());
    process.calls[call].outputs = {{output, 0}};
  }

  Phase phase_ = Phase::forward;
};

class ChainPlanning : public testing::Test {
 protected:
  ChainPlanning() {
    for (const Candidate& candidate : candidates)
      choices.push_back({&candidate, {{&model, model.add(candidate.effect)}}});
  }

  void turn_on(const std::string& id, const std::string& target) {
    const auto found = std::ranges::find_if(
        candidates, [&](const Candidate& one) { return one.fix.id == id && one.fix.target == target; });
    ASSERT_NE(found, candidates.end());
    model.set(found - candidates.begin(), true);
  }
  Bytes peak() { return std::ranges::max(model.profile().stretch_peaks()); }
  Selection solved(Bytes activations, std::optional<HostRoom> host) {
    Search search({{&model}, choices, survey.step_work()});
    search.solve({activations * kActivation, host});
    return search.selection();
  }

  static constexpr double kProductFlops = 2.0 * kRows * kWidth * kWidth;
  Chain chain;
  Card card{.capability = 80, .fp32_tflops = 20, .memory_gb_per_s = 1500, .pcie_generation = 4};
  Survey survey{{chain.process, 0, card, 1, kGiB}};
  Candidates candidates = all_candidates(survey, true);
  MemoryModel model{survey};
  std::vector<Choice> choices;
};

TEST_F(ChainPlanning, WithoutFixesTheModelIsTheTrace) {
  EXPECT_EQ(peak(), (kBlocks * kLayers + 2) * kActivation);
  EXPECT_EQ(survey.step_work().flops, 2 * kBlocks * kLayers * kProductFlops);
}

TEST_F(ChainPlanning, RecomputingKeepsOnlyInputsAndSkipsTheLastProduct) {
  for (int block = 0; block < kBlocks; ++block) turn_on("recompute", fmt::format("Net.{}", block));
  EXPECT_EQ(peak(), (kBlocks + kLayers - 1 + 2) * kActivation);
  EXPECT_EQ(model.added().flops, kBlocks * (kLayers - 1) * kProductFlops);
}

TEST_F(ChainPlanning, ARunKeepsOneInput) {
  const Bytes before = peak();
  turn_on("recompute", "Net.{0..3}");
  EXPECT_EQ(before - peak(), (4 * kLayers - 1) * kActivation);
}

TEST_F(ChainPlanning, OffloadingAroundRecomputationMovesOnlyItsInputs) {
  for (int block = 0; block < kBlocks; ++block) turn_on("recompute", fmt::format("Net.{}", block));
  turn_on("offload_activations", "Net");
  EXPECT_EQ(model.host_bytes(), kBlocks * (kActivation + kActivation / 32));  // with the pool's gaps
  EXPECT_LT(peak(), (kLayers + 4) * kActivation);
}

TEST_F(ChainPlanning, UploadsThatHideOneByOneStallBackwardTogether) {
  const Id first = kBlocks * kLayers;  // of backward
  const Effect upload{.uploads = {{chain.process.ops[first].event, 2e-3}}};
  model.set(model.add(upload), true);
  EXPECT_EQ(model.added().seconds, 0);
  model.set(model.add(upload), true);
  EXPECT_GT(model.added().seconds, 0);
  const double two = model.added().seconds;
  model.set(model.add(upload), true);
  EXPECT_NEAR(model.added().seconds, two + 2e-3, 1e-9);
}

TEST_F(ChainPlanning, AnyOrderOfSwitchingGivesTheSameModel) {
  std::mt19937 random(candidates.size());
  std::vector<bool> on(candidates.size());
  for (int turn = 0; turn < 300; ++turn) {
    const std::size_t index = random() % candidates.size();
    if (candidates[index].fix.options.contains("run")) continue;  // runs may not overlap
    model.set(index, on[index] = !on[index]);
  }
  MemoryModel fresh(survey);
  for (std::size_t index = 0; index < candidates.size(); ++index)
    fresh.set(fresh.add(candidates[index].effect), on[index]);
  EXPECT_EQ(model.profile().excess(0), fresh.profile().excess(0));
  EXPECT_EQ(model.host_bytes(), fresh.host_bytes());
  EXPECT_NEAR(model.added().seconds, fresh.added().seconds, 1e-9);
}

TEST_F(ChainPlanning, NothingIsChosenWithinTheBudget) { EXPECT_TRUE(solved(34, std::nullopt).chosen().empty()); }

TEST_F(ChainPlanning, ASmallSavingRecomputesLittle) {
  const Selection search = solved(28, HostRoom{});
  EXPECT_LE(search.peak(), 28 * kActivation);
  EXPECT_LE(search.added().flops, 7 * kProductFlops);
  EXPECT_EQ(search.host_bytes(), 0);
}

TEST_F(ChainPlanning, TheHostReachesWhatRecomputationCannot) {
  EXPECT_GT(solved(4, HostRoom{}).peak(), 4 * kActivation);
  for (std::size_t index = 0; index < candidates.size(); ++index) model.set(index, false);
  EXPECT_LE(solved(4, std::nullopt).peak(), 4 * kActivation);
}

TEST(Surveying, AutocastKeepsASavedCastAsLongAsOneThatNothingElseKeeps) {
  Chain chain;
  trace::Process& process = chain.process;
  process.operators.push_back({"aten::_to_copy", {"self", "unused"}});
  trace::Op &saved = process.ops[0], &unsaved = process.ops[kBlocks * kLayers - 1];
  for (trace::Op* cast : {&saved, &unsaved}) {
    cast->op = 1;
    cast->arguments[0].tensors[0].requires_grad = true;
    process.blocks[cast->arguments[0].tensors[0].block].role = trace::Role::weights;
  }
  process.calls[0].end = process.calls.back().end;
  const Card card{.fp32_tflops = 20, .memory_gb_per_s = 1500};
  const Survey survey({process, 0, card, 1, kGiB});
  const Id region_end = survey.blocks[unsaved.outputs[0].block].freed;
  EXPECT_GT(region_end, process.calls[0].end);
  EXPECT_EQ(survey.blocks[saved.outputs[0].block].released, region_end);
}

TEST(Search, LeavesRoomOnTheHostForWhatCanGoNowhereElse) {
  Chain chain;
  const Card card{.capability = 80, .fp32_tflops = 1, .memory_gb_per_s = 1500, .pcie_generation = 4};
  // After the pass, a large encoder visits the card.
  const Id encoder = chain.visit(20 * kActivation);
  const Survey survey{{chain.process, 0, card, 1, kGiB}};
  Candidates candidates = all_candidates(survey, true);
  candidates.push_back({{.id = "offload_module", .target = "Encoder"},
                        {.resized = {{encoder, 0}}, .seconds = 1, .host_bytes = 20 * kActivation}});
  MemoryModel model{survey};
  std::vector<Choice> choices;
  for (const Candidate& candidate : candidates)
    choices.push_back({&candidate, {{&model, model.add(candidate.effect)}}});
  Search search({{&model}, choices, survey.step_work()});
  search.solve({16 * kActivation, HostRoom{21 * kActivation, 21 * kActivation}});
  EXPECT_LE(search.selection().peak(), 16 * kActivation);
  EXPECT_LE(search.selection().host_bytes(), 21 * kActivation);
}

TEST(Search, DropsAFixThatOnlySavesTheLastBytes) {
  Chain chain;
  const Card card{.capability = 80, .fp32_tflops = 1, .memory_gb_per_s = 1500, .pcie_generation = 4};
  const Id large = chain.visit(100 * kActivation);
  const Survey survey{{chain.process, 0, card, 1, kGiB}};
  const Extra nearly_as_large{50 * kActivation, chain.process.blocks[large].allocated,
                              chain.process.blocks[large].freed};
  const Candidates candidates{
      {{.id = "offload_module", .target = "Large"}, {.resized = {{large, 0}}, .extra = {nearly_as_large}}},
      {{.id = "offload_module", .target = "Trifle"},
       {.extra = {{-8192, nearly_as_large.from, nearly_as_large.until}}}}};
  MemoryModel model{survey};
  std::vector<Choice> choices;
  for (const Candidate& candidate : candidates)
    choices.push_back({&candidate, {{&model, model.add(candidate.effect)}}});
  Search search({{&model}, choices, survey.step_work()});
  search.solve({50 * kActivation - 8192, std::nullopt});
  ASSERT_THAT(search.selection().chosen(), testing::ElementsAre(0, 1));
  search.drop_trifles();
  EXPECT_THAT(search.selection().chosen(), testing::ElementsAre(0));
}

TEST(Recomputation, IsNotOfferedWhereAnInputIsOverwritten) {
  Chain chain;
  chain.process.operators.push_back({"aten::mm_", {"self", "mat2"}, 1});
  chain.process.ops[kLayers].op = 1;
  const Card card{.fp32_tflops = 20, .memory_gb_per_s = 1500};
  std::vector<std::string> targets;
  for (const Candidate& candidate : registry().at("recompute").candidates(Survey({chain.process, 0, card, 1, kGiB})))
    targets.push_back(candidate.fix.target);
  EXPECT_THAT(targets, testing::IsSupersetOf({"Net.0", "Net.2", "Net.{0..1}"}));
  EXPECT_THAT(targets, testing::Not(testing::Contains("Net.1")));
}

}  // namespace
}  // namespace oomless::plan

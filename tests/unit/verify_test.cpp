#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <fstream>

#include "base/error.h"
#include "launch/scratch.h"
#include "verify/compare.h"

namespace oomless::verify {
namespace {

using testing::HasSubstr;

struct Captured {
  std::string kind, name;
  std::vector<float> values;
  int step = 1;
};
using Numbers = std::map<std::string, Captured>;

// One step of two parameters. `bias` has a true gradient of zero.
Numbers ordinary() {
  return {{"loss", {"loss", "1", {2}}},
          {"norm", {"norm", "1", {5}}},
          {"start", {"start", "weight", {1, 1}}},
          {"bias start", {"start", "bias", {0}}},
          {"gradient", {"gradient", "weight", {3, 4}}},
          {"bias gradient", {"gradient", "bias", {1e-8F}}},
          {"parameter", {"parameter", "weight", {0.9F, 0.9F}}},
          {"bias", {"parameter", "bias", {-0.05F}}},
          {"buffer", {"buffer", "mean", {0.5F}}}};
}

class Comparing : public testing::Test {
 protected:
  Captures captured(const Numbers& numbers, std::string_view tail = "") {
    const std::filesystem::path folder = scratch_.path() / std::to_string(count_++);
    std::filesystem::create_directory(folder);
    std::ofstream file(folder / "0-0.capture", std::ios::binary);
    for (const auto& [key, entry] : numbers) {
      const auto size = static_cast<std::streamsize>(entry.values.size() * sizeof(float));
      file << fmt::format("{}\t{}\tfloat32\t{}\t{}\t{}\n", entry.kind, entry.step, entry.values.size(), size,
                          entry.name);
      file.write(reinterpret_cast<const char*>(entry.values.data()), size);
    }
    file << tail << std::flush;
    return read_captures(folder);
  }

  Comparison with(const std::map<std::string, std::vector<float>>& changes, bool exact = false) {
    Numbers other = reference;
    for (const auto& [key, values] : changes) other.at(key).values = values;
    return compare(captured(reference), captured(other), {.exact = exact});
  }

  Comparison with_noise(const Numbers& other, const Numbers& jittered) {
    const Captures first = captured(reference);
    return compare(first, captured(other), {.noises = measure_noise(first, captured(jittered))});
  }

  Numbers changed(const std::string& key, std::vector<float> values) const {
    Numbers other = reference;
    other.at(key).values = std::move(values);
    return other;
  }

  void add_steps(int last) {
    for (int step = 2; step <= last; ++step) reference[std::to_string(step)] = {"gradient", "weight", {3, 4}, step};
  }

  static std::string only_difference(const Comparison& comparison) {
    if (comparison.differences.size() != 1) return fmt::format("{} differences", comparison.differences.size());
    return comparison.differences[0].name + ": " + comparison.differences[0].what;
  }

  Numbers reference = ordinary();

 private:
  launch::Scratch scratch_;
  int count_ = 0;
};

TEST_F(Comparing, TheSameNumbersAreBitwiseEqual) {
  const Comparison result = with({}, true);
  EXPECT_TRUE(result.equal() && result.bitwise);
  EXPECT_EQ(result.usable_steps, 1);
  EXPECT_NEAR(result.steps[0].gradient_norm, 5, 1e-9);
}

TEST_F(Comparing, AGradientIsMeasuredAgainstTheGlobalNorm) {
  const Comparison noise = with({{"bias gradient", {-1e-8F}}, {"bias", {0.05F}}});
  EXPECT_TRUE(noise.equal());
  EXPECT_FALSE(noise.bitwise);
  EXPECT_TRUE(with({{"bias gradient", {4e-5F}}}).equal());
  EXPECT_THAT(only_difference(with({{"bias gradient", {6e-5F}}})), HasSubstr("bias: gradient differs by 1.2e-05"));
}

TEST_F(Comparing, ASmallGradientIsMeasuredAgainstItsOwnSizeAndNoise) {
  const Numbers flipped = changed("bias gradient", {-1e-8F});
  EXPECT_TRUE(compare(captured(reference), captured(flipped), {}).needs_noise);
  EXPECT_EQ(only_difference(with_noise(flipped, changed("bias gradient", {1.0001e-8F}))),
            "bias: gradient differs by 2 of its own norm");
  EXPECT_TRUE(with_noise(flipped, changed("bias gradient", {3e-9F})).equal());
  EXPECT_FALSE(with({{"bias gradient", {1.00001e-8F}}}).needs_noise);
}

TEST_F(Comparing, TheLargestSampleOfNoiseCounts) {
  const Captures first = captured(reference), flipped = captured(changed("bias gradient", {-1e-8F}));
  const Captures quiet = captured(changed("bias gradient", {1.0001e-8F}));
  const Noises both = measure_noise(first, captured(changed("bias gradient", {3e-9F})), measure_noise(first, quiet));
  EXPECT_TRUE(compare(first, flipped, {.noises = measure_noise(first, quiet, both)}).equal());
}

TEST_F(Comparing, ALateOutlierPassesOnlyIfJitterMakesAsMany) {
  add_steps(40);
  Numbers other = changed("20", {3, 4.01F});
  EXPECT_THAT(only_difference(with_noise(other, reference)), HasSubstr("weight: gradient differs by 0.002"));
  const Numbers jittered = changed("30", {3.02F, 4});
  EXPECT_TRUE(with_noise(other, jittered).equal());
  other.at("10").values = {3, 4.01F};
  EXPECT_FALSE(with_noise(other, jittered).equal());
  EXPECT_FALSE(with_noise(changed("2", {3, 4.01F}), jittered).equal()) << "an early step has no such excuse";
}

TEST_F(Comparing, FromIdenticalGradientsUpdatesMustAgreeClosely) {
  EXPECT_THAT(only_difference(with({{"parameter", {0.901F, 0.901F}}})), HasSubstr("update differs by 0.01"));
}

TEST_F(Comparing, TheFinalStateCanDiffer) {
  for (const char* kind : {"state", "kept", "generator", "saved", "saved_state"}) {
    reference["final"] = {kind, "thing", {1, 2}};
    EXPECT_TRUE(with({}).equal()) << kind;
    EXPECT_THAT(only_difference(with({{"final", {1, 2.01F}}})), HasSubstr("thing: ")) << kind;
    EXPECT_TRUE(with({{"final", {1, 2.000001F}}}).equal()) << kind;
    EXPECT_FALSE(with({{"final", {1, 2.000001F}}}, true).equal()) << kind;
  }
}

TEST_F(Comparing, AnAverageThatNeverMovesDiffersHoweverLittle) {
  reference["average"] = {"kept", "shadow", {1, 2}};
  Numbers other = changed("average", {1, 2.000001F});
  other["mark"] = {"constant", "shadow", {}};
  EXPECT_EQ(only_difference(compare(captured(reference), captured(other), {})),
            "shadow: never changes in the second run");
}

TEST_F(Comparing, APatchMayKeepOtherStateAndAPlanMayNot) {
  const Numbers other = reference;
  reference["momentum"] = {"state", "weight [momentum]", {1, 2}};
  const Comparison patched = compare(captured(reference), captured(other), {});
  EXPECT_TRUE(patched.equal());
  EXPECT_THAT(patched.uncompared, testing::ElementsAre("weight [momentum]"));
  EXPECT_FALSE(compare(captured(reference), captured(other), {.same_script = true}).equal());
}

TEST_F(Comparing, AnExactPlanMayChangeNoBit) {
  EXPECT_TRUE(with({{"parameter", {0.9F, std::nextafter(0.9F, 1.0F)}}}).equal());
  EXPECT_THAT(only_difference(with({{"parameter", {0.9F, std::nextafter(0.9F, 1.0F)}}}, true)),
              HasSubstr("not bit-identical"));
  EXPECT_THAT(only_difference(with({{"buffer", {std::nextafter(0.5F, 1.0F)}}}, true)),
              HasSubstr("mean: buffer differs"));
}

TEST_F(Comparing, EachKindOfNumberCanDiffer) {
  EXPECT_THAT(only_difference(with({{"parameter", {0.8F, 0.8F}}})), HasSubstr("weight: update differs by 1 of"));
  EXPECT_THAT(only_difference(with({{"buffer", {0.95F}}})), HasSubstr("mean: buffer differs"));
  EXPECT_THAT(only_difference(with({{"loss", {2.1F}}})), HasSubstr("loss: is 2.1, not 2"));
  EXPECT_THAT(only_difference(with({{"norm", {10}}})), HasSubstr("before clipping"));
  EXPECT_THAT(only_difference(with({{"start", {1, 2}}})), HasSubstr("initial value differs"));
  EXPECT_THAT(only_difference(with({{"gradient", {3, NAN}}})), HasSubstr("beyond measure"));
  EXPECT_THAT(only_difference(with({{"gradient", {3}}})), HasSubstr("has the shape [1], not [2]"));
}

TEST_F(Comparing, AMissingGradientIsNamedWhicheverRunLacksIt) {
  Numbers other = reference;
  other.erase("bias gradient");
  EXPECT_EQ(only_difference(compare(captured(reference), captured(other), {})),
            "bias: gradient is missing in the second run");
  EXPECT_EQ(only_difference(compare(captured(other), captured(reference), {})),
            "bias: gradient is missing in the first run");
  EXPECT_FALSE(compare(captured(reference), {}, {}).equal());
}

TEST_F(Comparing, OnlyTheReferencesPrecisionLoosensTheLimit) {
  Numbers other = reference;
  other["gradient"].values = {3, 4.01F};
  other["fact"] = {"fact", "torch.bfloat16", {1}};
  EXPECT_FALSE(compare(captured(reference), captured(other), {}).equal());
  EXPECT_TRUE(compare(captured(other), captured(reference), {}).equal());
}

TEST_F(Comparing, AStepThatOverflowedProvesNothing) {
  reference["gradient"].values = {INFINITY, 4};
  EXPECT_EQ(with({}).usable_steps, 0);
}

TEST_F(Comparing, ARecordThatIsCutShortIsLeftOutAndADamagedOneRefused) {
  EXPECT_EQ(captured(reference, "loss\t2\tfloat32\t\t4\t1\nab").begin()->second.last_step(), 1);
  EXPECT_THROW(captured(reference, "nonsense\n"), UserError);
}

}  // namespace
}  // namespace oomless::verify

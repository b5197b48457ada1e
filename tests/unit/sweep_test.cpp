#include "analysis/sweep.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace oomless::analysis {
namespace {

using testing::ElementsAre;

const Card kCard{.capacity = 10'000};

Measurement needing(Bytes bytes) { return {.fits = bytes <= kCard.capacity, .required = bytes, .pass_peak = bytes}; }

Sweep sweep_of(const std::vector<std::string>& texts, int* runs = nullptr) {
  std::vector<Setting> settings;
  settings.reserve(texts.size());
  for (const std::string& text : texts) settings.push_back(Setting::parse(text));
  return sweep(settings, kCard, [&](const Choice& choice) {
    if (runs) ++*runs;
    const auto value = [&](const char* name) { return choice.contains(name) ? std::stoll(choice.at(name)) : 1; };
    if (value("batch") == 13) return Measurement{.failure = "unlucky"};
    return needing(1000 + 100 * value("batch") * value("size") * value("size") + value("seed"));
  });
}

TEST(Sweep, NamesEachGrowthAndRanksThem) {
  const Sweep result = sweep_of({"seed=1,2,3", "batch=1,4,8", "size=1,8,3"});
  std::vector<std::string> found;
  found.reserve(result.trends.size());
  for (const Trend& trend : result.trends) found.push_back(trend.name + " " + trend.growth);
  EXPECT_THAT(found, ElementsAre("size quadratic", "batch linear", "seed flat"));
}

TEST(Sweep, FindsTheLargestValueBetweenTheListedOnes) {
  int runs = 0;
  EXPECT_EQ(sweep_of({"batch=1,1000"}, &runs).trends[0].largest_fitting, "89");
  EXPECT_EQ(runs, 4);
  EXPECT_EQ(sweep_of({"batch=8,64,512"}).trends[0].largest_fitting, "88");
  EXPECT_EQ(sweep_of({"size=1,32"}).trends[0].largest_fitting, "9");
  EXPECT_FALSE(sweep_of({"batch=100,200"}).anything_fits());
}

TEST(Sweep, AValueThatCrashesIsLeftOutOfTheTrend) {
  const Trend trend = sweep_of({"batch=1,4,8,13"}).trends[0];
  EXPECT_EQ(trend.growth, "linear");
  EXPECT_EQ(trend.largest_fitting, "8");
}

TEST(Sweep, ReplacesOnlyItsOwnPlaceholders) {
  EXPECT_THAT(substituted({"--n={n}x{n}", "{'a': {n}}", "{other}", "{"}, {{"n", "{n}1"}}),
              ElementsAre("--n={n}1x{n}1", "{'a': {n}1}", "{other}", "{"));
}

TEST(Sweep, RefusesSettingsThatMeanNothing) {
  for (const char* text : {"batch", "=1", "batch=", "batch=1,,2"})
    EXPECT_THROW(Setting::parse(text), UserError) << text;
  EXPECT_THAT(Setting::parse("n=1, 2,1.0").values, ElementsAre("1", "2"));
  EXPECT_THROW(require_placeholders({"{m}"}, {Setting::parse("n=1")}), UserError);
  EXPECT_THROW(require_placeholders({"{n}"}, {Setting::parse("n=1"), Setting::parse("n=2")}), UserError);
}

}  // namespace
}  // namespace oomless::analysis

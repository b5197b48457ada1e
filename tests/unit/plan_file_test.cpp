#include <gmock/gmock.h>

#include <random>
#include <set>

#include "base/error.h"
#include "plan/contract.h"
#include "plan/events.h"
#include "plan/plan.h"
#include "plan/registry.h"
#include "plan/targets.h"

namespace oomless::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;
using testing::ThrowsMessage;

std::vector<std::string> joined(const std::vector<std::string>& targets) {
  std::vector<Fix> fixes;
  fixes.reserve(targets.size());
  for (const std::string& target : targets) fixes.push_back({.id = "recompute", .target = target});
  std::vector<std::string> result;
  for (const Fix& fix : join_ranges(fixes)) result.push_back(fix.target);
  return result;
}

TEST(PlanFile, KeepsTheHostsNeed) {
  const Plan plan = parse_plan(plan_text({.host_peak = 40 * kGiB, .host_pinned = 24 * kGiB}));
  EXPECT_EQ(std::pair(plan.host_peak, plan.host_pinned), std::pair(40 * kGiB, 24 * kGiB));
  EXPECT_EQ(parse_plan(R"({"format": 1, "fixes": []})").host_peak, 0);
  EXPECT_THAT([] { parse_plan(R"({"format": 1, "host": {"peak": "much"}, "fixes": []})"); },
              ThrowsMessage<UserError>(HasSubstr("\"peak\" in bytes")));
}

TEST(PlanFile, ReadsBackWhatItWrote) {
  const Dimensions dimensions{{"0", 1}, {"mask", -1}};
  const Fix sliced{.id = "slice_call",
                   .target = "Net.\"odd\"",
                   .saves = 5 * kGiB,
                   .options = {{"training", true},
                               {"elements", std::int64_t{4}},
                               {"type", std::string("a:b")},
                               {"ranks", dimensions},
                               {"inputs", dimensions},
                               {"outputs", dimensions}}};
  const Fix offloaded{.id = "offload_optimizer", .options = {{"share", 0.25}}};
  const Plan plan = parse_plan(plan_text({"python train.py", "A100", {sliced, offloaded}}));
  EXPECT_THAT(plan.fixes, ElementsAre(sliced, offloaded));
  EXPECT_EQ(plan.command, "python train.py");
  EXPECT_FALSE(plan.exact());
  EXPECT_TRUE(parse_plan(plan_text({})).fixes.empty());
}

TEST(PlanFile, NamesWhatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "not JSON"},
      {"[]", "no list of \"fixes\""},
      {R"({"fixes": []})", "\"format\" is null"},
      {R"({"format": 2, "fixes": []})", "\"format\" is 2"},
      {R"({"format": 1, "fixes": [3]})", "has no \"id\""},
      {R"({"format": 1, "fixes": [{"id": "a", "target": 1}]})", "\"target\" must be a string"},
      {R"({"format": 1, "fixes": [{"id": "a", "class": "advice"}]})", "\"advice\""},
      {R"({"format": 1, "fixes": [{"id": "a", "options": {"run": [1]}}]})", "\"run\" of a cannot be [1]"},
      {R"({"format": 1, "fixes": [{"id": "teleport"}]})", "no fix called \"teleport\""},
      {R"({"format": 1, "fixes": [{"id": "recompute", "options": {"rnu": 2}}]})",
       "no option \"rnu\"; it has late, run"},
      {R"({"format": 1, "fixes": [{"id": "recompute", "options": {"run": 0}}]})", "\"run\" of recompute cannot be 0"},
      {R"({"format": 1, "fixes": [{"id": "recompute", "options": {"run": true}}]})", "cannot be true"},
      {R"({"format": 1, "fixes": [{"id": "offload_optimizer", "options": {"share": 1.5}}]})", "cannot be 1.5"},
      {R"({"format": 1, "fixes": [{"id": "slice_call"}]})", "needs the option \"elements\""},
      {std::string(100'000, '['), "nested too deeply"}};
  for (const auto& bad : cases)
    EXPECT_THAT([&] { parse_plan(bad.first); }, ThrowsMessage<UserError>(HasSubstr(bad.second)));
}

TEST(PlanFile, CannotCallARoundingFixExact) {
  EXPECT_FALSE(parse_plan(R"({"format": 1, "fixes": [{"id": "attention_rows", "class": "exact"}]})").exact());
}

TEST(Contract, HasAPlannerAndARuntimeFileForEachFix) {
  EXPECT_EQ(registry().size(), contract().size());
  const std::filesystem::path python = OOMLESS_SOURCE_DIR "/python/oomless/fixes";
  for (const auto& [id, definition] : contract()) {
    EXPECT_TRUE(registry().contains(id)) << id;
    EXPECT_TRUE(exists(python / (id + ".py")) || exists(python / id / "__init__.py")) << id;
  }
}

TEST(Contract, ScalesDownOnlySizes) {
  const Plan plan = scaled_down({.fixes = {{.id = "offload_optimizer", .options = {{"share", 0.5}}}}});
  EXPECT_THAT(plan.fixes[0].options, ElementsAre(Pair("group_bytes", Option(std::int64_t{1})),
                                                 Pair("min_bytes", Option(std::int64_t{1})), Pair("share", 0.5)));
}

TEST(Events, AreReadOnceEachAndWithoutABrokenLine) {
  const std::string line =
      R"({"event": "gave_way", "fix": "recompute", "target": "N.0", "reason": "why", "place": "a.py:3"})";
  const std::vector<Event> events = parse_events(line + "\n" + line + "\n" + R"({"event": "acted", "fi)");
  EXPECT_THAT(remarks_on_giving_way(events), ElementsAre("The fix recompute on N.0 at a.py:3 gave way: why."));
  EXPECT_EQ(events.size(), 1);
}

TEST(JoinRanges, JoinsNumbersIntoARangeOrAList) {
  EXPECT_THAT(joined({"N.b.1.mlp", "N.b.0.mlp", "N.b.2.mlp", "N.b.4.mlp", "N.b.3.attn"}),
              ElementsAre("N.b.{0,1,2,4}.mlp", "N.b.3.attn"));
  EXPECT_THAT(joined({"N.0.r.0", "N.0.r.1", "N.1.r.0", "N.1.r.1"}), ElementsAre("N.{0..1}.r.{0..1}"));
  EXPECT_THAT(joined({"N.01", "N.02", "*"}), ElementsAre("N.01", "N.02", "*"));
}

TEST(JoinRanges, LeavesRunsAsTheyAre) {
  EXPECT_THAT(joined({"N.{0..1}", "N.{2..3}"}), ElementsAre("N.{0..1}", "N.{2..3}"));
  EXPECT_THAT(joined({"N.0.{act,out}", "N.1.{act,out}"}), ElementsAre("N.{0..1}.{act,out}"));
}

TEST(JoinRanges, ListsThePlacesOfTheSameBlocks) {
  EXPECT_THAT(joined({"N.down.2.b.0.ff", "N.down.2.b.1.ff", "N.mid.b.0.ff", "N.mid.b.1.ff", "N.up.b.0.ff"}),
              testing::ElementsAre("N.{down.2.b.{0..1},mid.b.{0..1},up.b.0}.ff"));
}

TEST(JoinRanges, NamesTheSameModulesAsBefore) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::set<std::string> names;
    while (names.size() < 12) {
      std::string name = "N";
      for (auto depth = random() % 4; depth-- > 0;) name += std::array{".0", ".1", ".3", ".ff", ".up"}[random() % 5];
      names.insert(name);
    }
    std::vector<std::string> expanded;
    for (const std::string& target : joined({names.begin(), names.end()}))
      std::ranges::copy(modules_of(target), std::back_inserter(expanded));
    EXPECT_THAT(expanded, testing::UnorderedElementsAreArray(names));
  }
}

TEST(JoinRanges, ShortensLongRunsWithinAList) {
  EXPECT_THAT(joined({"N.0.a", "N.1.a", "N.4.a", "N.5.a", "N.6.a", "N.7.a", "N.9.a"}),
              testing::ElementsAre("N.{0,1,{4..7},9}.a"));
}

TEST(JoinRanges, AddsSavingsAndKeepsDifferentOptionsApart) {
  const std::vector<Fix> fixes = join_ranges({{.id = "a", .target = "N.0", .saves = 1},
                                              {.id = "a", .target = "N.1", .saves = 2},
                                              {.id = "a", .target = "N.2", .saves = 4, .options = {{"late", true}}}});
  ASSERT_EQ(fixes.size(), 2);
  EXPECT_EQ(fixes[0].saves, 3);
}

TEST(JoinRanges, JoinsKindsOfModuleOnlyInALongPlan) {
  std::vector<Fix> fixes;
  for (const char letter : std::string_view("abcdefghijklm")) {
    const std::string type = letter < 'c' ? std::string(1, letter) : "z";
    fixes.push_back({.id = letter < 'd' ? "a" : std::string(1, letter),
                     .target = std::string("N.") + letter,
                     .options = {{"type", type}}});
  }
  const std::vector<Fix> joined = join_ranges(fixes);
  ASSERT_EQ(joined.size(), 11);
  EXPECT_EQ(joined[0].target, "N.{a,b,c}");
  EXPECT_EQ(std::get<std::string>(joined[0].options.at("type")), "a or b or z");
  fixes.pop_back();
  EXPECT_EQ(join_ranges(fixes), fixes);
}

}  // namespace
}  // namespace oomless::plan

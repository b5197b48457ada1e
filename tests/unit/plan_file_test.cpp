#include <gmock/gmock.h>

#include "base/error.h"
#include "plan/plan.h"

namespace oomless::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<std::string> joined(const std::vector<std::string>& targets) {
  std::vector<Fix> fixes;
  fixes.reserve(targets.size());
  for (const std::string& target : targets) fixes.push_back({.id = "recompute", .target = target});
  std::vector<std::string> result;
  for (const Fix& fix : join_ranges(fixes)) result.push_back(fix.target);
  return result;
}

TEST(PlanFile, ReadsBackWhatItWrote) {
  const Fix fix{.id = "slice_call",
                .kind = FixClass::rounding,
                .target = "Net.\"odd\"",
                .saves = 5 * kGiB,
                .options = {{"flag", true},
                            {"count", std::int64_t{4}},
                            {"share", 0.25},
                            {"text", std::string("a:b")},
                            {"dimensions", std::map<std::string, std::int64_t>{{"0", 1}, {"mask", -1}}}}};
  const Plan plan = parse_plan(plan_text({"python train.py", "A100", {fix, {.id = "group_optimizer"}}}));
  EXPECT_THAT(plan.fixes, ElementsAre(fix, Fix{.id = "group_optimizer"}));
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
      {R"({"format": 1, "fixes": [{"id": "a", "options": {"run": [1]}}]})", "\"run\" cannot be [1]"},
      {std::string(100'000, '['), "nested too deeply"}};
  for (const auto& bad : cases)
    EXPECT_THAT([&] { parse_plan(bad.first); }, ThrowsMessage<UserError>(HasSubstr(bad.second)));
}

TEST(JoinRanges, JoinsOnlyConsecutiveNumbers) {
  EXPECT_THAT(joined({"N.b.1.mlp", "N.b.0.mlp", "N.b.2.mlp", "N.b.4.mlp", "N.b.3.attn"}),
              ElementsAre("N.b.{0..2}.mlp", "N.b.4.mlp", "N.b.3.attn"));
  EXPECT_THAT(joined({"N.0.r.0", "N.0.r.1", "N.1.r.0", "N.1.r.1"}), ElementsAre("N.{0..1}.r.{0..1}"));
  EXPECT_THAT(joined({"N.01", "N.02", "*"}), ElementsAre("N.01", "N.02", "*"));
}

TEST(JoinRanges, LeavesRunsAsTheyAre) {
  EXPECT_THAT(joined({"N.{0..1}", "N.{2..3}"}), ElementsAre("N.{0..1}", "N.{2..3}"));
  EXPECT_THAT(joined({"N.0.{act,out}", "N.1.{act,out}"}), ElementsAre("N.{0..1}.{act,out}"));
}

TEST(JoinRanges, AddsSavingsAndKeepsDifferentOptionsApart) {
  const std::vector<Fix> fixes = join_ranges({{.id = "a", .target = "N.0", .saves = 1},
                                              {.id = "a", .target = "N.1", .saves = 2},
                                              {.id = "a", .target = "N.2", .saves = 4, .options = {{"late", true}}}});
  ASSERT_EQ(fixes.size(), 2);
  EXPECT_EQ(fixes[0].saves, 3);
}

}  // namespace
}  // namespace oomless::plan

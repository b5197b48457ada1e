#include "verify/parts.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "plan/contract.h"
#include "verify/runs.h"

namespace oomless::verify {
namespace {

namespace fs = std::filesystem;
using Events = std::vector<plan::Event>;

// The dry run itself; then a weight, its pinned copy, its gradient, and the CPU's wider forms of those.
constexpr Bytes kDryRun = 2 * kGiB, kBytesAWeight = 24;
// FLUX's largest block has 340 M, and the embedding of a 7 B language model up to 550 M.
constexpr std::int64_t kMostWeights = 640'000'000;
// Each trial's own passes count as steps, too. The dry run ends itself in the script's second.
constexpr int kStepsOfTrials = 100'000;

std::int64_t most_weights(Bytes room) { return std::min<std::int64_t>(kMostWeights, (room - kDryRun) / kBytesAWeight); }

bool is_action(const plan::Event& event) { return event.kind == plan::Event::Kind::acted; }

bool has_rounded(const Events& events) {
  return std::ranges::any_of(events, [](const plan::Event& event) {
    return is_action(event) && plan::definition_of(event.fix).kind == plan::FixClass::rounding;
  });
}

class PartsJudge {
 public:
  explicit PartsJudge(fs::path folder) : folder_(std::move(folder)) {}

  Verification judge(const plan::Plan& plan) {
    std::ifstream lines(folder_ / "parts.jsonl");
    for (std::string line; std::getline(lines, line);) {
      const auto entry = nlohmann::json::parse(line, nullptr, false);
      if (entry.contains("part")) add_part(entry);
      if (entry.contains("like")) add_module(entry);
      if (entry.contains("missing")) {
        require_none_stopped(
            {{plan::Event::Kind::stopped, entry["fix"], entry["missing"], "this run has no such module"}});
      }
    }
    if (tried_.empty()) {
      throw UserError(
          fmt::format("There is nothing to compare: in the first steps, the script called no module of the "
                      "plan, and no fix touched its optimizer. {}",
                      kUseSmallSizes));
    }
    result_.parts.emplace();
    for (auto& [number, tried] : tried_) result_.parts->push_back(std::move(tried.part));
    result_.exercises = exercises_of(plan, planned_[0], planned_[1]);
    result_.scaled_down = !planned_[1].empty();
    planned_[0].insert(planned_[0].end(), planned_[1].begin(), planned_[1].end());
    result_.remarks = plan::remarks_on_giving_way(planned_[0]);
    return std::move(result_);
  }

 private:
  static constexpr std::array kPlans{"shipped", "scaled_down"};
  using EventsByPlan = std::array<Events, kPlans.size()>;

  struct Tried {
    Part part;
    EventsByPlan events;
  };

  void add_part(const nlohmann::json& entry) {
    const int number = entry["part"];
    auto& [part, events] = tried_[number];
    part = {.name = entry["name"],
            .type = entry["type"],
            .weights = entry.value("weights", std::int64_t{0}),
            .shapes = entry.value("shapes", Part::Shapes()),
            .real_shapes = entry.value("real_shapes", Part::Shapes()),
            .parameters = entry.value("of", 0),
            .problem = entry.value("problem", "")};
    const fs::path folder = folder_ / std::to_string(number);
    part.equal = part.problem.empty();
    for (std::size_t index = 0; index < kPlans.size(); ++index) {
      const Events reported = plan::read_events(folder / kPlans[index] / "events");
      require_none_stopped(reported);
      if (!part.problem.empty() || !fs::exists(folder / kPlans[index])) continue;
      compare_part(folder, kPlans[index], !has_rounded(reported), part);
      events[index] = reported;
      for (const plan::Event& event : reported) {
        if (is_action(event)) part.fixes.insert(event.fix);
        if (event.target == plan::kEverywhere) planned_[index].push_back(event);
      }
    }
  }

  // What the fixes did in the part counts for each module of its kind, under the name that the plan uses.
  void add_module(const nlohmann::json& entry) {
    auto& [part, events] = tried_.at(entry["like"]);
    part.modules.push_back(entry["name"]);
    for (const auto& [fix, planned, path] : entry["uses"].get<std::vector<std::array<std::string, 3>>>()) {
      for (std::size_t index = 0; index < kPlans.size(); ++index) {
        for (plan::Event event : events[index]) {
          if (event.fix != fix || event.target != part.name + path) continue;
          event.target = planned;
          if (std::ranges::find(planned_[index], event) == planned_[index].end()) planned_[index].push_back(event);
        }
      }
    }
  }

  void compare_part(const fs::path& folder, const char* trial, bool exact, Part& part) {
    const Captures reference = read_captures(folder / "reference");
    Rules rules{.exact = exact, .same_script = true, .noises = Noises()};
    if (fs::exists(folder / "again")) {
      const Comparison by_itself = compare(reference, read_captures(folder / "again"), {.exact = true});
      if (!by_itself.equal()) part.problem = "it does not repeat by itself";
      rules.noises = measure_noise(reference, read_captures(folder / "jittered"));
    }
    const Comparison one = compare(reference, read_captures(folder / trial), rules);
    part.equal = part.equal && one.equal() && part.problem.empty();
    if (part.problem.empty()) merge(one, result_.comparison);
  }

  static void merge(const Comparison& one, Comparison& all) {
    all.bitwise = all.bitwise && one.bitwise && one.equal();
    for (const Difference& difference : one.differences) {
      const bool is_new =
          std::ranges::find(all.differences, difference.name, &Difference::name) == all.differences.end();
      if (is_new) all.differences.push_back(difference);
    }
    if (all.precision.empty() || one.max_relative_error > all.max_relative_error) {
      all.max_relative_error = one.max_relative_error;
      all.worst = one.worst;
      all.tolerance = one.tolerance;
      all.precision = one.precision;
    }
  }

  fs::path folder_;
  std::map<int, Tried> tried_;
  EventsByPlan planned_;  // about the plan's own targets
  Verification result_;
};

}  // namespace

bool parts_are_possible(const plan::Plan& plan, Bytes room) { return !plan.fixes.empty() && most_weights(room) > 0; }

Verification judge_parts(const fs::path& folder, const plan::Plan& plan) { return PartsJudge(folder).judge(plan); }

Verification verify_parts(const Request& request, const plan::Plan& plan, Bytes room) {
  if (most_weights(room) <= 0) {
    throw UserError(fmt::format("Verifying in parts needs more than {} of host memory, and {} is available.",
                                format_bytes(kDryRun), format_bytes(room)));
  }
  launch::VirtualRun run = request.run;
  launch::Sandbox sandbox(run.sandbox);
  const fs::path folder = sandbox.exchange_folder() / "parts";
  fs::create_directory(folder);
  write_file(folder / "shipped.json", plan::plan_text(plan));
  write_file(folder / "scaled_down.json", plan::plan_text(plan::scaled_down(plan)));
  run.plan.reset();
  run.steps = kStepsOfTrials;
  run.fast_forward = run.raise_oom = false;
  run.progress_label = "Computing each kind of block";
  run.extra_environment.insert({{"OOMLESS_VERIFY_PARTS", folder},
                                {"OOMLESS_VERIFY_MOST_WEIGHTS", std::to_string(most_weights(room))},
                                {"MALLOC_MMAP_THRESHOLD_", "1048576"}});
  require_success(launch::record(run, sandbox).ending, "after `--`");
  Verification result = judge_parts(folder, plan);
  result.device = "the CPU, as a virtual " + run.card.name;
  return result;
}

}  // namespace oomless::verify

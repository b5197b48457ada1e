// Offers to step the optimizer in groups, to shard its state, and to keep its state on the host.
#include <algorithm>
#include <bit>
#include <set>

#include "plan/sources.h"

namespace oomless::plan {
namespace {

using trace::Phase;
using trace::Role;

constexpr Bytes kBroadcastBytes = 32 * kMiB;  // as in shard_optimizer.py
constexpr int kGroupsUnderWay = 3;
constexpr int kShares = 8;
constexpr double kSecondsPerGroup = 200e-6;  // on the host

// One run of the optimizer's own code.
struct Step {
  Id begin = 0, end = 0;  // events
  Bytes weights = 0, state = 0, temporaries = 0, largest_weight = 0;
  double seconds = 0;
};

class Stepping {
 public:
  explicit Stepping(const Survey& survey) : survey_(survey), process_(survey.process) {
    for (Id op = 0; op < process_.ops.size();) op = survey.phase_of(op) == Phase::optimizer ? read_step(op) : op + 1;
    for (Id block = 0; block < process_.blocks.size(); ++block) {
      if (process_.blocks[block].role == Role::optimizer && survey.blocks[block].bytes > 0) state_.push_back(block);
    }
    group_bytes_ =
        static_cast<Bytes>(std::bit_floor(static_cast<std::uint64_t>(std::max(survey.subject.budget / 128, kMiB))));
  }

  [[nodiscard]] bool is_empty() const { return steps_.empty(); }
  [[nodiscard]] bool has_state() const { return !state_.empty(); }
  [[nodiscard]] bool state_was_loaded() const {
    return std::ranges::any_of(
        state_, [&](Id id) { return process_.events[process_.blocks[id].allocated].phase == Phase::load; });
  }

  // `hosted` is the share of this rank's state that is kept on the host.
  [[nodiscard]] Candidate candidate(int ranks, double hosted) const {
    Candidate result{.fix = {.id = hosted > 0 ? "offload_optimizer" : "group_optimizer"}, .alternatives = "optimizer"};
    result.fix.options["group_bytes"] = group_bytes_;
    if (hosted > 0 && hosted < 1) result.fix.options["share"] = hosted;
    if (ranks > 1) {
      result.companions.push_back(result.fix);
      result.fix = {.id = "shard_optimizer"};
    }
    Effect& effect = result.effect;
    const double kept = (1 - hosted) / ranks;
    for (const Id block : temporaries_) effect.resized.push_back({block, 0});
    for (const Id block : state_) effect.resized.push_back({block, scaled(survey_.blocks[block].bytes, kept)});
    for (const Step& step : steps_) add_step(effect, step, ranks, hosted);
    return result;
  }

 private:
  static Bytes scaled(Bytes bytes, double factor) { return static_cast<Bytes>(static_cast<double>(bytes) * factor); }

  Id read_step(Id first) {
    Id end = first;
    std::set<Id> seen;
    Step step{.begin = survey_.ops[first].begin};
    const int number = process_.events[step.begin].step;
    for (; end < process_.ops.size() && survey_.phase_of(end) == Phase::optimizer &&
           process_.events[process_.ops[end].event].step == number;
         ++end) {
      for_each_input(process_.ops[end], [&](const trace::Tensor& tensor, std::size_t) {
        if (!seen.insert(tensor.block).second) return;
        const Bytes bytes = survey_.blocks[tensor.block].bytes;
        const Role role = process_.blocks[tensor.block].role;
        if (role == Role::optimizer) step.state += bytes;
        if (role == Role::weights) {
          step.weights += bytes;
          step.largest_weight = std::max(step.largest_weight, bytes);
        }
      });
    }
    step.end = survey_.ops[end - 1].end;
    step.seconds = survey_.work({first, end}).seconds;
    step.temporaries = read_temporaries({first, end});
    if (step.weights > 0) steps_.push_back(step);
    return end;
  }

  // Returns the most that is alive at once.
  Bytes read_temporaries(Span span) {
    std::map<Id, Bytes> changes;
    for (Id op = span.first_op; op < span.end_op; ++op) {
      for (const Id block : survey_.ops[op].made) {
        const BlockFacts& facts = survey_.blocks[block];
        if (process_.blocks[block].role == Role::optimizer || facts.freed >= survey_.ops[span.end_op].begin) continue;
        temporaries_.push_back(block);
        changes[process_.blocks[block].allocated] += facts.bytes;
        changes[facts.freed + 1] -= facts.bytes;
      }
    }
    Bytes level = 0, highest = 0;
    for (const auto& [event, bytes] : changes) highest = std::max(highest, level += bytes);
    return highest;
  }

  void add_step(Effect& effect, const Step& step, int ranks, double hosted) const {
    const auto weights = static_cast<double>(step.weights);
    const double group = std::min(1.0, static_cast<double>(std::max(group_bytes_, step.largest_weight)) / weights);
    const double under_way = group + (kGroupsUnderWay - 1) * static_cast<double>(group_bytes_) / weights;
    // An optimizer that loops over parameters has small temporaries already.
    const Bytes temporaries =
        std::min(step.temporaries, std::max(scaled(step.temporaries, group), 3 * step.largest_weight));
    const Bytes streamed = scaled(step.state, std::min(hosted / ranks, under_way));
    effect.extra.push_back({temporaries + streamed + (ranks > 1 ? 3 * kBroadcastBytes : 0), step.begin, step.end});
    const Bytes hosted_bytes = scaled(step.state, hosted / ranks);
    effect.host_bytes = std::max(effect.host_bytes, hosted_bytes);
    const Card& card = survey_.subject.card;
    // Both directions run at once, and the arithmetic hides behind them.
    const double moving = transfer_seconds(hosted_bytes + streamed / kGroupsUnderWay, card);
    const double computing = step.seconds / ranks;
    const double broadcasting = ranks > 1 ? transfer_seconds(step.weights, card) : 0;
    const double grouping = kSecondsPerGroup * weights / static_cast<double>(group_bytes_) / ranks;
    effect.seconds += std::max(
        0.0, std::max(moving, computing * hosted) + computing * (1 - hosted) + broadcasting + grouping - step.seconds);
  }

  const Survey& survey_;
  const trace::Process& process_;
  std::vector<Step> steps_;
  std::vector<Id> state_, temporaries_;
  Bytes group_bytes_ = 0;
};

}  // namespace

Candidates optimizer_candidates(const Survey& survey) {
  const Stepping stepping(survey);
  if (stepping.is_empty()) return {};
  Candidates candidates{stepping.candidate(1, 0)};
  if (!stepping.has_state()) return candidates;
  for (int share = 1; share <= kShares; ++share) candidates.push_back(stepping.candidate(1, 1.0 * share / kShares));
  if (survey.subject.ranks > 1 && uses_ddp(survey.process)) {
    for (const double hosted : {0.0, 0.5, 1.0}) candidates.push_back(stepping.candidate(survey.subject.ranks, hosted));
  }
  // State that was loaded straight to the card leaves it only if the checkpoint does.
  for (const Candidate& load : stepping.state_was_loaded() ? load_candidates(survey) : Candidates()) {
    for (Candidate& candidate : candidates) {
      if (candidate.fix.id != "group_optimizer") candidate.companions.push_back(load.fix);
    }
  }
  return candidates;
}

}  // namespace oomless::plan

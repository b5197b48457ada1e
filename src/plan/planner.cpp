#include "plan/planner.h"

#include <algorithm>
#include <array>
#include <deque>

#include "analysis/nodes.h"
#include "base/text.h"
#include "plan/contract.h"
#include "plan/registry.h"
#include "plan/search/search.h"
#include "plan/subjects.h"

namespace oomless::plan {
namespace {

constexpr int kMostReplays = 3;

// To within a few replays: the predicted requests are not exact enough to deserve more.
Bytes rough_capacity(const std::vector<allocator::Request>& requests, const allocator::Settings& settings, Bytes peak) {
  constexpr std::array<Bytes, 15> kPermille{5, 10, 15, 20, 30, 40, 50, 65, 80, 100, 130, 170, 250, 500, 1000};
  const auto capacity = [&](Bytes permille) { return peak + std::max(peak, 4 * kGiB) / 1000 * permille; };
  const auto fails = [&](Bytes permille) {
    return allocator::replay(requests, settings, capacity(permille)).refusal.has_value();
  };
  return capacity(*std::partition_point(kPermille.begin(), kPermille.end() - 1, fails));
}

// One process on one card.
struct Track {
  Track(const Subject& subject, bool exact_only)
      : survey(subject), candidates(all_candidates(survey, exact_only)), model(survey) {}

  Survey survey;
  Candidates candidates;
  MemoryModel model;
};

bool concerns(const Candidate& candidate, std::string_view id, std::string_view module) {
  if (std::ranges::find(candidate.companions, id, &Fix::id) != candidate.companions.end()) return true;
  if (candidate.fix.id != id) return false;
  const std::string pattern = without_digits(module);
  const auto names_it = [&](const std::string& claim) { return without_digits(claim).ends_with(" " + pattern); };
  return module.empty() || without_digits(candidate.fix.target) == pattern ||
         std::ranges::any_of(candidate.claims, names_it);
}

}  // namespace

struct Planner::State {
  const trace::Trace& trace;
  Bytes outside = 0;
  std::optional<HostRoom> host_room;
  Bytes host_margin = 0;  // of that room, for each rank
  int ranks = 1;          // on one node
  std::deque<Track> tracks;
  Work unplanned;
  std::optional<Search> search;
  Bytes slack = 0;  // what the allocator needs beyond the allocated bytes
  std::optional<AllocatorChange> allocator_change;
  bool must_change_allocator = false;
  std::vector<Fix> for_guests;  // in every plan

  void start_search();
  void leave_room_on_host(Bytes budget);
  void solve(Bytes budget);
  Bytes replayed(bool with_change);
  std::vector<Fix> chosen_fixes();
  Bytes offload_guests(const analysis::Device& device);
};

Planner::Planner(const trace::Trace& trace, const analysis::Result& result, const Means& means)
    : state_(new State{.trace = trace}) {
  State& state = *state_;
  for (const auto& [id, planning] : registry()) {
    if (planning.allocator) state.allocator_change = planning.allocator;
  }
  for (const analysis::Device& device : result.devices) {
    state.outside = std::max(state.outside, device.outside - state.offload_guests(device));
  }
  const Bytes budget = std::max(trace.card.capacity - state.outside, trace.card.capacity / 8);
  for (Subject& subject : subjects_of(trace, budget)) {
    subject.disk = means.disk;
    const Work work = state.tracks.emplace_back(subject, means.exact_only).survey.step_work();
    state.unplanned = {state.unplanned.flops + work.flops, state.unplanned.seconds + work.seconds};
    state.ranks = std::max(state.ranks, subject.ranks);
  }
  state.unplanned.seconds = std::max(state.unplanned.seconds, kLaunchSeconds);
  state.ranks = std::max(state.ranks / analysis::placement_of(trace).nodes, 1);
  for (const Track& track : state.tracks) {
    if (!result.host.limit) break;
    const HostRoom room = host_room_of(track.survey.process, (*result.host.limit - result.host.peak) / state.ranks);
    state.host_room = room.within(state.host_room.value_or(room));
  }
  state.host_margin = host_margin_of(result.host.limit.value_or(0)) / state.ranks;
  state.slack = budget / 50;
  state.start_search();
  for (const std::string& id : means.left_out) rule_out(id);
}

Planner::~Planner() = default;

// Ranks that load a checkpoint onto another rank's card. Returns what that card is spared if they do not.
Bytes Planner::State::offload_guests(const analysis::Device& device) {
  Bytes spared = 0;
  for (const analysis::Guest& guest : device.guests) {
    if (guest.reserved == 0) continue;
    const Survey survey({trace.processes[guest.process], device.index, trace.card, 1, trace.card.capacity});
    Bytes offloaded = 0;
    for (Candidate& candidate : all_candidates(survey, true)) {
      if (!candidate.offloads_loads) continue;
      offloaded += candidate.effect.host_bytes;
      for_guests.emplace_back(std::move(candidate.fix)).saves = candidate.effect.host_bytes * guest.copies;
    }
    spared += std::min(offloaded, guest.reserved) * guest.copies;
  }
  return spared;
}

void Planner::State::start_search() {
  std::vector<MemoryModel*> models;
  std::vector<Choice> choices;
  std::multimap<std::string, std::size_t> by_target;
  for (Track& track : tracks) {
    models.push_back(&track.model);
    for (const Candidate& candidate : track.candidates) {
      auto [known, end] = by_target.equal_range(candidate.fix.target);
      const auto is_same = [&](const Candidate& other) {
        return other.fix == candidate.fix && other.companions == candidate.companions;
      };
      while (known != end && !is_same(*choices[known->second].candidate)) ++known;
      if (known == end) {
        known = by_target.emplace(candidate.fix.target, choices.size());
        choices.emplace_back();
      }
      Choice& choice = choices[known->second];
      if (!choice.candidate || candidate.needs_loads_offloaded) choice.candidate = &candidate;
      choice.wanted_flags.insert(candidate.wanted_flags.begin(), candidate.wanted_flags.end());
      choice.effects.emplace_back(&track.model, track.model.add(candidate.effect));
    }
  }
  search.emplace(Selection(std::move(models), std::move(choices), unplanned));
}

// Greed would fill the host with what could go to disk, and leave no room for what could not.
void Planner::State::leave_room_on_host(Bytes budget) {
  const std::vector<Choice>& choices = search->selection().choices();
  const Candidate* leanest = nullptr;
  for (const Choice& choice : choices) {
    if (choice.candidate->effect.disk_bytes > (leanest ? leanest->effect.disk_bytes : 0)) leanest = choice.candidate;
  }
  if (!host_room || !leanest) return;
  search->solve({budget, std::nullopt});
  const auto is_rival = [&](std::size_t choice) {
    return choices[choice].candidate->alternatives == leanest->alternatives;
  };
  const std::vector<std::size_t> chosen = search->selection().chosen();
  const auto rival = std::ranges::find_if(chosen, is_rival);
  const Bytes excess = search->selection().excess_on_host(host_room->less(host_margin));
  if (excess <= 0 || rival == chosen.end()) return;
  const Bytes most = std::max(choices[*rival].candidate->effect.host_bytes - excess, leanest->effect.host_bytes);
  for (std::size_t choice = 0; choice < choices.size(); ++choice) {
    if (is_rival(choice) && choices[choice].candidate->effect.host_bytes > most) search->selection().ban(choice);
  }
}

// The host's margin is given up only where no plan leaves it.
void Planner::State::solve(Bytes budget) {
  if (host_room) {
    search->solve({budget, host_room->less(host_margin)});
    if (search->selection().peak() <= budget) return;
    search->selection().clear();
  }
  search->solve({budget, host_room});
}

// What the allocator needs, without the memory outside it.
Bytes Planner::State::replayed(bool with_change) {
  Bytes most = 0;
  for (Track& track : tracks) {
    auto settings = allocator::Settings::parse(track.survey.process.allocator_settings);
    if (with_change && allocator_change) allocator_change->apply(settings);
    const Bytes peak = std::ranges::max(track.model.profile().stretch_peaks());
    most = std::max(most, rough_capacity(track.model.requests(), settings, peak));
  }
  return most;
}

std::vector<Fix> Planner::State::chosen_fixes() {
  std::vector<Fix> fixes, companions = for_guests;
  for (const std::size_t choice : search->selection().chosen()) {
    const Candidate& candidate = *search->selection().choices()[choice].candidate;
    fixes.push_back(candidate.fix);
    for (const std::string& flag : search->selection().choices()[choice].wanted_flags)
      fixes.back().options[flag] = true;
    fixes.back().saves = search->selection().saving({choice});
    std::ranges::copy(candidate.companions, std::back_inserter(companions));
    for (const Choice& other : search->selection().choices()) {
      if (candidate.needs_loads_offloaded && other.candidate->offloads_loads)
        companions.push_back(other.candidate->fix);
    }
  }
  for (const Fix& companion : companions) {
    const auto is_same = [&](const Fix& fix) { return fix.id == companion.id && fix.target == companion.target; };
    if (std::ranges::none_of(fixes, is_same)) fixes.push_back(companion);
  }
  describe_targets(trace, fixes);
  return fixes;
}

Proposal Planner::propose(Bytes capacity) {
  State& state = *state_;
  Search& search = *state.search;
  Selection& selection = search.selection();
  const Bytes room = std::max(capacity - state.outside, kMiB);
  Bytes needed = 0;
  state.leave_room_on_host(std::max(room - state.slack, kMiB));
  for (int replay = 0; replay < kMostReplays; ++replay) {
    const Bytes budget = std::max(room - state.slack, kMiB);
    if (replay == 0 || !search.tighten(budget)) state.solve(budget);
    const bool is_out_of_reach = selection.peak() > budget;
    search.drop_trifles();
    needed = state.replayed(true);
    if (needed <= room || is_out_of_reach) break;
    state.slack = std::max(state.slack + room / 200, needed - selection.peak());
  }
  Proposal proposal{.by_module = state.chosen_fixes()};
  proposal.plan = {shell_words(state.trace.command), state.trace.card.name, join_ranges(proposal.by_module)};
  std::ranges::stable_sort(proposal.plan.fixes, std::greater(), &Fix::saves);
  if (const std::optional<AllocatorChange>& change = state.allocator_change) {
    // Without the change, fragmentation turns on details that the model of a plan does not have.
    const Bytes plain = state.replayed(false);
    const bool plenty_of_room =
        plain <= room - room / 10 && !proposal.plan.fixes.empty() && !state.must_change_allocator;
    const bool already = std::ranges::none_of(state.tracks, [&](const Track& track) {
      auto settings = allocator::Settings::parse(track.survey.process.allocator_settings);
      return change->apply(settings);
    });
    if (plenty_of_room || already) {
      needed = plain;
    } else {
      proposal.plan.fixes.emplace_back(change->fix).saves = std::max<Bytes>(plain - needed, 0);
    }
    state.must_change_allocator = true;  // should this one prove too small
  }
  proposal.reaches = needed <= room;
  proposal.required = needed + state.outside;
  proposal.peak_allocated = selection.peak();
  proposal.slowdown = 1 + std::max(selection.added().seconds, 0.0) / state.unplanned.seconds;
  proposal.recomputed_flops_ratio = std::max(selection.arithmetic(), 0.0);
  proposal.host_bytes = selection.host_bytes() * state.ranks;
  return proposal;
}

void Planner::limit_host(Bytes added) {
  const Bytes each = std::max<Bytes>(added, 0) / state_->ranks;
  const HostRoom room{each, each};
  state_->host_room = room.within(state_->host_room.value_or(room));
}

void Planner::rule_out(std::string_view id, std::string_view module) {
  if (state_->allocator_change && state_->allocator_change->fix.id == id) state_->allocator_change.reset();
  std::erase_if(state_->for_guests, [&](const Fix& fix) { return fix.id == id; });
  Selection& selection = state_->search->selection();
  for (std::size_t choice = 0; choice < selection.choices().size(); ++choice) {
    if (concerns(*selection.choices()[choice].candidate, id, module)) selection.ban(choice);
  }
}

}  // namespace oomless::plan

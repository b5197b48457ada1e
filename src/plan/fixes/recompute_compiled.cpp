// Offers to lower what compiled graphs save for backward. Their operators are not in the trace, and the compiler
// chooses what to keep, so this is an estimate that the trial corrects.
#include <algorithm>

#include "plan/registry.h"

namespace oomless::plan::fixes::recompute_compiled {
namespace {

using trace::Phase;

// By outermost compiled call: what its generated code allocates in forward and frees in backward.
std::map<Id, std::vector<Id>> saved_by_graphs(const Survey& survey) {
  const trace::Process& process = survey.process;
  std::map<Id, std::vector<Id>> saved;
  if (std::ranges::count(process.notes, "compiled", &trace::Note::kind) == 0) return saved;
  std::vector<Id> open;  // calls
  for (const trace::Event& event : process.events) {
    if (event.kind == trace::Event::Kind::call_begin) open.push_back(event.index);
    if (event.kind == trace::Event::Kind::call_end) std::erase(open, event.index);
    if (event.kind != trace::Event::Kind::allocate || event.phase != Phase::forward) continue;
    const trace::Block& block = process.blocks[event.index];
    const BlockFacts& facts = survey.blocks[event.index];
    const bool is_saved =
        block.op == kNone && block.freed != kNone && process.events[facts.freed].phase == Phase::backward;
    if (is_saved && facts.bytes > 0 && block.role == trace::Role::activations)
      saved[open.empty() ? kNone : open.back()].push_back(event.index);
  }
  return saved;
}

// By module of a compiled call: the weights that autograd never keeps, as under autocast, where it keeps their casts.
std::map<Id, Bytes> unsaved_weights(const Survey& survey, const std::map<Id, std::vector<Id>>& graphs) {
  const trace::Process& process = survey.process;
  std::vector<bool> is_saved(process.blocks.size());
  for (const trace::Op& op : process.ops) {
    for (const Id block : op.saved) is_saved[block] = true;
  }
  std::vector<Id> weights;
  for (Id id = 0; id < process.blocks.size(); ++id) {
    const trace::Block& block = process.blocks[id];
    if (block.role == trace::Role::weights && block.module != kNone && !is_saved[id]) weights.push_back(id);
  }
  std::map<Id, Bytes> unsaved;
  for (const auto& [id, blocks] : graphs) {
    if (id == kNone || !unsaved.try_emplace(process.calls[id].module).second) continue;
    const trace::Call& call = process.calls[id];
    const std::string& wrapper = process.modules[call.module].name;
    const std::string prefix = wrapper.substr(0, wrapper.find('<')) + ".";
    for (const Id weight : weights) {
      const trace::Block& block = process.blocks[weight];
      const bool is_alive = block.allocated < call.begin && survey.blocks[weight].freed > call.begin;
      if (is_alive && (process.modules[block.module].name + ".").starts_with(prefix))
        unsaved[call.module] += survey.blocks[weight].bytes;
    }
  }
  return unsaved;
}

// The compiler takes its budget of what a graph saves beyond the size of all its inputs, and ignores it where that is
// nothing: choose_saved_values_set in torch/_functorch/partitioners.py.
double share_kept(const Survey& survey, const std::vector<Id>& blocks, Bytes unsaved_inputs, double budget) {
  Bytes saved = 0;
  for (const Id block : blocks) saved += survey.blocks[block].bytes;
  if (budget > 0 && saved <= unsaved_inputs) return 1;
  return budget * static_cast<double>(saved - unsaved_inputs) / static_cast<double>(saved);
}

void add_graph(const Survey& survey, const std::vector<Id>& blocks, double kept, Effect& effect) {
  Bytes dropped = 0, total = 0, largest = 0;
  Id first_free = kNone, last_free = 0;
  for (const Id block : blocks) {
    const BlockFacts& facts = survey.blocks[block];
    total += facts.bytes;
    first_free = std::min(first_free, facts.freed);
    last_free = std::max(last_free, facts.freed);
    if (static_cast<double>(2 * dropped + facts.bytes) / 2 > (1 - kept) * static_cast<double>(total)) continue;
    dropped += facts.bytes;
    largest = std::max(largest, facts.bytes);
    effect.absent.push_back({block, survey.process.blocks[block].allocated, facts.freed});
  }
  // A replay holds a tensor or two of its own. The more was kept, the more of them fit where backward has freed some.
  const double in_flight = (1 - kept) * (1 - kept) * static_cast<double>(std::min(dropped, 2 * largest));
  effect.extra.push_back({static_cast<Bytes>(in_flight), first_free, last_free});
}

Candidates candidates_in(const Survey& survey) {
  // Forward is a third of a step, and the compiler repeats the cheapest operators first.
  constexpr double kShareOfStep = 1.0 / 3;
  const std::map<Id, std::vector<Id>> saved = saved_by_graphs(survey);
  if (saved.empty()) return {};
  const std::map<Id, Bytes> unsaved = unsaved_weights(survey, saved);
  Candidates candidates;
  for (const double budget : {0.75, 0.5, 0.35, 0.2, 0.1, 0.0}) {
    Candidate candidate{.fix = {.id = "recompute_compiled", .options = {{"budget", budget}}}, .alternatives = "budget"};
    for (const auto& [call, blocks] : saved) {
      const Bytes inputs = call == kNone ? 0 : unsaved.at(survey.process.calls[call].module);
      add_graph(survey, blocks, share_kept(survey, blocks, inputs, budget), candidate.effect);
    }
    candidate.effect.seconds = kShareOfStep * (1 - budget) * (1 - budget) * survey.step_work().seconds;
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::recompute_compiled

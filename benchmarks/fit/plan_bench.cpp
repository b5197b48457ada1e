// The planner alone, on a saved trace. Prints JSON.
//   oomless_plan_bench search TRACE SIZE [--exact|--disk]  the plan for a capacity, unconfirmed, and its search time
//   oomless_plan_bench price TRACE CARD [ID=TARGET...]  the time model's figures, for the run and for those fixes
#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <span>

#include "analysis/analyse.h"
#include "base/error.h"
#include "plan/planner.h"
#include "plan/registry.h"
#include "plan/search/memory_model.h"
#include "trace/reader.h"

namespace {

using namespace oomless;
using Words = std::span<const std::string>;

void search(trace::Trace& trace, Words words) {
  trace.card.capacity = parse_bytes(words[0]);
  const analysis::Result result = analysis::analyse(trace);
  const std::clock_t start = std::clock();
  const plan::Proposal proposal =
      plan::Planner(trace, result, {words.back() == "--exact", words.back() == "--disk" ? "." : ""})
          .propose(trace.card.capacity);
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  std::size_t events = 0;
  for (const trace::Process& process : trace.processes) events += process.events.size();
  fmt::print(R"({{"seconds": {}, "events": {}, "reaches": {}, "required": {}, "slowdown": {}, "flops_ratio": {},)"
             "\n\"plan\": {}}}\n",
             seconds, events, proposal.reaches, proposal.required, proposal.slowdown, proposal.recomputed_flops_ratio,
             plan::plan_text(proposal.plan));
}

// What a lower bound for streaming needs: a step's seconds by pass, and the weights that each pass reads.
nlohmann::json passes_of(const plan::Survey& survey, double steps) {
  using trace::Phase;
  const trace::Process& process = survey.process;
  double backward = 0, optimizer = 0, with_gradients = 0;
  std::map<trace::Id, Bytes> weights, in_backward, trained;
  for (trace::Id id = 0; id < process.ops.size(); ++id) {
    const Phase phase = survey.phase_of(id);
    const double seconds = survey.work({id, id + 1}).seconds / steps;
    const bool is_differentiated = survey.ops[id].backward_begin != trace::kNone;
    backward += phase == Phase::backward ? seconds : 0;
    optimizer += phase == Phase::optimizer ? seconds : 0;
    with_gradients += is_differentiated && phase == Phase::forward ? seconds : 0;
    plan::for_each_input(process.ops[id], [&](const trace::Tensor& tensor, std::size_t) {
      if (process.blocks[tensor.block].role != trace::Role::weights || phase == Phase::setup) return;
      const Bytes bytes = weights[tensor.block] = survey.blocks[tensor.block].bytes;
      if (phase == Phase::backward || is_differentiated) in_backward[tensor.block] = bytes;
      if (phase == Phase::optimizer) trained[tensor.block] = bytes;
    });
  }
  const auto sum = [](const std::map<trace::Id, Bytes>& blocks) {
    Bytes total = 0;
    for (const auto& [block, bytes] : blocks) total += bytes;
    return total;
  };
  return {{"backward_seconds", backward},
          {"optimizer_seconds", optimizer},
          {"forward_with_gradients", with_gradients},
          {"weight_bytes", sum(weights)},
          {"backward_weight_bytes", sum(in_backward)},
          {"trained_bytes", sum(trained)},
          {"link_bytes_per_second", kGiB / plan::transfer_seconds(kGiB, survey.subject.card)}};
}

void price(const trace::Trace& trace, Words words) {
  const Card& card = find_card(words[0]);
  const auto& process = *std::ranges::max_element(trace.processes, {}, [](const auto& one) { return one.ops.size(); });
  const plan::Survey survey({process, 0, card, 1, card.capacity});
  const plan::Candidates candidates = plan::all_candidates(survey, true);
  plan::MemoryModel model(survey);
  for (const std::string& word : words.subspan(1)) {
    const auto found = std::ranges::find_if(candidates, [&](const plan::Candidate& candidate) {
      return fmt::format("{}={}", candidate.fix.id, candidate.fix.target) == word &&
             !candidate.fix.options.contains("share");
    });
    if (found == candidates.end()) throw UserError("The planner does not offer " + word);
    model.set(model.add(found->effect), true);
  }
  const auto ends = std::ranges::count(process.events, trace::Event::Kind::step_end, &trace::Event::kind);
  const auto steps = static_cast<double>(std::max<std::ptrdiff_t>(ends, 1));
  const plan::Work work = survey.step_work();
  nlohmann::json figures = passes_of(survey, steps);
  figures.update({{"step_seconds", work.seconds / steps},
                  {"step_flops", work.flops / steps},
                  {"slowdown", 1 + model.added().seconds / work.seconds}});
  fmt::print("{}\n", figures.dump());
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv, argv + argc);
    if (words.size() < 4) throw UserError("The first lines of plan_bench.cpp give the usage.");
    trace::Trace trace = trace::read_trace(words[2]);
    if (words[1] == "search") {
      search(trace, Words(words).subspan(3));
    } else {
      price(trace, Words(words).subspan(3));
    }
    return kYes;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return kCannot;
  }
}

// Offers to recompute single modules, and runs of sibling modules that feed each other.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <utility>

#include "plan/contract.h"
#include "plan/registry.h"

namespace oomless::plan::fixes::recompute {
namespace {

using trace::Call;
using trace::Process;
using Modules = std::vector<Id>;

// What ending a tape and starting its replay take on the host.
constexpr double kSecondsPerCall = 150e-6;
constexpr std::array<std::size_t, 5> kRunLengths{2, 3, 4, 8, 16};
constexpr std::size_t kLongestRunFromAnywhere = 3;

std::vector<Id> input_blocks(const Call& call) {
  std::vector<Id> blocks;
  for (const trace::CallArgument& argument : call.inputs) {
    for (const trace::Tensor& tensor : argument.tensors) {
      if (tensor.block != kNone) blocks.push_back(tensor.block);
    }
  }
  return blocks;
}

bool returns(const Call& call, Id block) {
  return std::ranges::find(call.outputs, block, &trace::Tensor::block) != call.outputs.end();
}

bool feeds(const Call& first, const Call& second) {
  return first.end_op == second.first_op && first.parent == second.parent &&
         std::ranges::any_of(input_blocks(second), [&](Id block) { return returns(first, block); });
}

// A large input that is overwritten before backward would have to go to the host and back.
bool is_repeatable(const Survey& survey, Span span) {
  static const Bytes largest_copy = integer_of("recompute", "largest_copy_on_card");
  const Process& process = survey.process;
  Id repeated_at = kNone;
  for (Id op = span.first_op; op < span.end_op; ++op)
    repeated_at = std::min(repeated_at, survey.ops[op].backward_begin);
  bool repeatable = true;
  for (Id op = span.first_op; op < span.end_op && repeatable && repeated_at != kNone; ++op) {
    for_each_input(process.ops[op], [&](const trace::Tensor& tensor, std::size_t) {
      const trace::Block& block = process.blocks[tensor.block];
      if (block.allocated >= survey.ops[span.first_op].begin || block.requested <= largest_copy) return;
      const std::vector<Id>& writers = survey.blocks[tensor.block].writers;
      const auto next_writer = std::ranges::lower_bound(writers, span.first_op);
      if (next_writer != writers.end() && survey.ops[*next_writer].begin < repeated_at) repeatable = false;
    });
  }
  return repeatable;
}

std::vector<Id> weights_read_in_forward_only(const Survey& survey, Span span) {
  const Process& process = survey.process;
  std::set<Id> weights;
  for (Id op = span.first_op; op < span.end_op; ++op) {
    for_each_input(process.ops[op], [&](const trace::Tensor& tensor, std::size_t) {
      if (process.blocks[tensor.block].role == trace::Role::weights) weights.insert(tensor.block);
    });
    for (const Id saved : process.ops[op].saved) weights.erase(saved);
  }
  return {weights.begin(), weights.end()};
}

std::string target_of(const Process& process, const Modules& modules) {
  const std::string& first = process.modules[modules[0]].name;
  if (modules.size() == 1) return first;
  const std::string prefix = first.substr(0, first.rfind('.') + 1);
  std::vector<std::string> ends;
  bool counts_up = true;
  for (const Id module : modules) {
    ends.push_back(process.modules[module].name.substr(prefix.size()));
    const auto first_number = std::strtoul(ends[0].c_str(), nullptr, 10);
    counts_up = counts_up && ends.back() == std::to_string(first_number + ends.size() - 1);
  }
  return counts_up ? fmt::format("{}{{{}..{}}}", prefix, ends.front(), ends.back())
                   : fmt::format("{}{{{}}}", prefix, fmt::join(ends, ","));
}

// Follows recompute.py: a call joins the one before it if it takes that one's output and is not the run's first.
std::optional<Candidate> recomputing(const Survey& survey, const Modules& modules) {
  const Process& process = survey.process;
  std::vector<Id> calls;
  for (const Id module : modules) std::ranges::copy(survey.training_calls(module), std::back_inserter(calls));
  std::ranges::sort(calls);
  Candidate candidate{.fix = {.id = "recompute", .target = target_of(process, modules)}};
  std::vector<Recomputation>& recomputed = candidate.effect.recomputed;
  const Call* previous = nullptr;
  for (const Id id : calls) {
    const Call& call = process.calls[id];
    std::vector<Id> inputs = input_blocks(call);
    if (previous && call.module != modules[0] &&
        std::erase_if(inputs, [&](Id block) { return returns(*previous, block); })) {
      if (!feeds(*previous, call)) return std::nullopt;
      recomputed.back().call_ends.push_back(std::exchange(recomputed.back().span.end_op, call.end_op));
    } else {
      recomputed.push_back({{call.first_op, call.end_op}, {}});
    }
    std::ranges::copy(inputs, std::back_inserter(recomputed.back().inputs));
    previous = &call;
  }
  if (std::ranges::none_of(recomputed, [&](const auto& one) { return survey.saves_enough(one.span); }) ||
      !std::ranges::all_of(recomputed, [&](const auto& one) { return is_repeatable(survey, one.span); })) {
    return std::nullopt;
  }
  for (Recomputation& one : recomputed) one.weights = weights_read_in_forward_only(survey, one.span);
  candidate.effect.seconds = kSecondsPerCall * static_cast<double>(calls.size());
  if (modules.size() > 1) {
    candidate.fix.options["run"] = static_cast<std::int64_t>(modules.size());
    for (const Id module : modules) candidate.claims.push_back("outermost wrapper of " + process.modules[module].name);
  }
  return candidate;
}

// Each chain of distinct sibling modules in which one call feeds the next.
std::set<Modules> chains_of(const Survey& survey) {
  const Process& process = survey.process;
  std::set<Modules> chains;
  struct Open {
    const Call* last = nullptr;
    Modules modules;
  };
  std::map<Id, Open> open;  // by calling call
  const auto close = [&](Open& chain) {
    if (chain.modules.size() > 1) chains.insert(chain.modules);
    chain.modules.clear();
  };
  for (const Call& call : process.calls) {
    if (!call.grad_enabled || call.end == kNone || call.module == kNone) continue;
    const trace::Module& module = process.modules[call.module];
    if (module.parent == kNone || module.name.find_first_of("<{},") != std::string::npos) continue;
    Open& chain = open[call.parent];
    if (chain.last && (process.modules[chain.last->module].parent != module.parent || !feeds(*chain.last, call) ||
                       std::ranges::find(chain.modules, call.module) != chain.modules.end())) {
      close(chain);
    }
    chain.modules.push_back(call.module);
    chain.last = &call;
  }
  for (auto& [caller, chain] : open) close(chain);
  return chains;
}

Candidates candidates_in(const Survey& survey) {
  std::set<Modules> targets;
  for (Id module = 0; module < survey.calls.size(); ++module) targets.insert({module});
  for (const Modules& chain : chains_of(survey)) {
    for (const std::size_t length : kRunLengths) {
      const std::size_t stride = length <= kLongestRunFromAnywhere ? 1 : length;
      for (std::size_t first = 0; first + length <= chain.size(); first += stride) {
        const auto begin = chain.begin() + static_cast<std::ptrdiff_t>(first);
        targets.emplace(begin, begin + static_cast<std::ptrdiff_t>(length));
      }
    }
  }
  Candidates candidates;
  for (const Modules& modules : targets) {
    if (auto candidate = recomputing(survey, modules)) candidates.push_back(std::move(*candidate));
  }
  return candidates;
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::recompute

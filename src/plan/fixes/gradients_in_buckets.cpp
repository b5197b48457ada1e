// Offers to keep gradients in DDP's buckets only, and to keep those in host memory.
#include <algorithm>
#include <tuple>

#include "plan/registry.h"

namespace oomless::plan::fixes::gradients_in_buckets {
namespace {

using trace::Role;

// DDP's own blocks that outlive a backward pass.
bool is_bucket(const Survey& survey, Id block) {
  const trace::Process& process = survey.process;
  const auto in_backward = [&](Id op) { return survey.phase_of(op) == trace::Phase::backward; };
  return process.blocks[block].role == Role::communication &&
         std::ranges::any_of(survey.blocks[block].users, in_backward);
}

// Every operator on a gradient or a bucket then crosses the link, and so does the collective.
Candidate in_host_memory(const Survey& survey, Candidate candidate) {
  const trace::Process& process = survey.process;
  candidate.fix.options["on_host"] = true;
  std::map<Id, Bytes> changes;
  for (Id block = 0; block < process.blocks.size(); ++block) {
    const BlockFacts& facts = survey.blocks[block];
    if (is_bucket(survey, block)) {
      candidate.effect.resized.push_back({block, 0});
      changes[process.blocks[block].allocated] += facts.bytes;
      changes[facts.freed] -= facts.bytes;
    } else if (process.blocks[block].role == Role::gradients) {
      const auto uses = std::ranges::count_if(facts.users, [&](Id op) { return !survey.is_view(op); });
      candidate.effect.seconds += static_cast<double>(uses + 1) * transfer_seconds(facts.bytes, survey.subject.card);
    }
  }
  Bytes level = 0;
  for (const auto& [event, bytes] : changes)
    candidate.effect.host_bytes = std::max(candidate.effect.host_bytes, level += bytes);
  return candidate;
}

// DDP makes new buckets once, in a forward pass. Gradients that are still there then keep the old ones alive.
void add_rebuilding(const Survey& survey, Effect& effect) {
  const trace::Process& process = survey.process;
  Extra old{.from = kNone};
  for (Id block = 0; block < process.blocks.size(); ++block) {
    const Id allocated = process.blocks[block].allocated;
    if (is_bucket(survey, block) && process.events[allocated].phase == trace::Phase::forward)
      std::tie(old.from, old.until) = std::pair(std::min(old.from, allocated), allocated);
  }
  for (Id block = 0; block < process.blocks.size(); ++block) {
    const trace::Block& gradient = process.blocks[block];
    if (gradient.role == Role::gradients && gradient.allocated < old.from && survey.blocks[block].freed > old.from)
      old.bytes += survey.blocks[block].bytes;
  }
  if (old.from != kNone) effect.extra.push_back(old);
}

Candidates candidates_in(const Survey& survey) {
  const trace::Process& process = survey.process;
  if (!survey.uses_ddp()) return {};
  Candidate candidate{.fix = {.id = "gradients_in_buckets"}, .alternatives = "buckets"};
  for (Id block = 0; block < process.blocks.size(); ++block) {
    const Id maker = process.blocks[block].role == Role::gradients ? survey.last_op_for(block) : kNone;
    if (maker != kNone) candidate.effect.absent.push_back({block, survey.ops[maker + 1].end, kNone});
  }
  const Candidate on_host = in_host_memory(survey, candidate);
  add_rebuilding(survey, candidate.effect);
  return {candidate, on_host};
}

}  // namespace

Planning planning() { return {.candidates = candidates_in}; }

}  // namespace oomless::plan::fixes::gradients_in_buckets

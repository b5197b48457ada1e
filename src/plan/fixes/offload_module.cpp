// Offers to keep a module's frozen weights in host memory between their uses; or all its weights; or their gradients
// too.
#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "base/strings.h"
#include "plan/contract.h"
#include "plan/registry.h"
#include "plan/search/holdings.h"
#include "plan/search/passes.h"

namespace oomless::plan::fixes::offload_module {
namespace {

using trace::Phase;
using trace::Process;
using trace::Role;

constexpr Bytes kLeastShareOfBudget = 200, kNegligibleShareOfBlock = 8;
constexpr double kSecondsPerFetch = 50e-6;  // on the host
constexpr int kGroupsUnderWay = 3;

// What the runtime does for one target, as residency/schedule.py, gradients.py and steps.py have it.
class Streaming {
 public:
  Streaming(const Survey& survey, const Passes& passes, Id target, bool from_start)
      : survey_(survey),
        process_(survey.process),
        passes_(passes),
        target_(target),
        from_start_(from_start),
        block_bytes_(survey.subject.share_of_budget(48)) {}

  void offload_weight(Id block) {
    const BlockFacts& facts = survey_.blocks[block];
    const Id leaves = leaves_at(block);
    effect_.absent.push_back({block, leaves, kNone});
    host_changes_[process_.blocks[block].allocated] += facts.bytes;
    if (process_.blocks[block].freed != kNone) host_changes_[process_.blocks[block].freed] -= facts.bytes;
    largest_ = std::max(largest_, facts.bytes);
    if (from_start_) offload_earlier_forms(block);
    Id latest_call = kNone;
    std::map<Id, Id> saved_until;  // by call
    for (const Id user : facts.users) {
      if (survey_.ops[user].begin <= leaves) continue;
      const Id call = call_around(user);
      if (call == kNone) {
        if (is_saved_by_checkpoint(user, latest_call)) {
          saved_until[latest_call] = survey_.ops[user].end;
        } else if (!survey_.is_view(user)) {
          use_outside_calls(user, block);
        }
        continue;
      }
      read_only_ = read_only_ && !std::ranges::binary_search(facts.writers, user);
      if (std::exchange(latest_call, call) == call) continue;
      used_in_calls_[call] += facts.bytes;
      effect_.seconds += kSecondsPerFetch;
    }
    for (const auto& [call, until] : saved_until) {
      saved_in_calls_[call] += facts.bytes;
      effect_.extra.push_back({facts.bytes, process_.calls[call].begin, until});
    }
  }

  // Weights that leave the card again before any call have no module. A fix that watches arrivals takes them all.
  void offload_nameless_weights(Bytes smallest) {
    const Id first_call = process_.calls.empty() ? survey_.last_event() : process_.calls.front().begin;
    for (Id id = 0; from_start_ && id < process_.blocks.size() && process_.blocks[id].allocated < first_call; ++id) {
      const trace::Block& block = process_.blocks[id];
      const bool has_left = block.freed != kNone && block.freed < first_call;
      if (block.role != Role::weights || block.module != kNone || !has_left || survey_.blocks[id].bytes < smallest)
        continue;
      effect_.absent.push_back({id, block.allocated, kNone});
      offload_earlier_forms(id);
    }
  }

  void offload_gradient(Id block) {
    const trace::Block& gradient = process_.blocks[block];
    const BlockFacts& facts = survey_.blocks[block];
    const Id maker = survey_.last_op_for(block), leaves = survey_.ops[maker + 1].end;
    effect_.absent.push_back({block, leaves, kNone});
    gradient_bytes_[{gradient.module, gradient.name}] = facts.bytes;
    download(maker, facts.bytes);
    for (const Id user : facts.users) {
      if (survey_.ops[user].begin <= leaves || survey_.is_view(user)) continue;
      if (!clips(user)) use_outside_calls(user, block);
      const bool accumulates = std::ranges::binary_search(facts.writers, user);
      if (accumulates && is_in_backward(user)) download(user, facts.bytes);
    }
  }

  Candidate candidate() {
    for (const auto& [call, bytes] : used_in_calls_) stream(process_.calls[call], bytes, saved_in_calls_[call]);
    // A script that moves its model to the host and back makes new blocks each time.
    Bytes held = 0;
    for (const auto& [event, change] : host_changes_) effect_.host_bytes = std::max(effect_.host_bytes, held += change);
    for (const auto& [parameter, bytes] : gradient_bytes_) effect_.idle_host_bytes += bytes;
    effect_.host_bytes += effect_.idle_host_bytes;
    const Bytes window = block_bytes_ * integer_of("offload_module", "blocks_prefetched");
    for (const auto& [pass, bytes] : uploaded_) {
      share(pass, bytes, passes_[pass].phase == Phase::optimizer ? step_window() : window);
    }
    // Another cap, so that it is another pool.
    for (const auto& [pass, bytes] : downloaded_) share(pass, bytes, window + 1);
    for (const auto& [pass, bytes] : uploaded_) {  // a forward pass prefetches into that room
      if (passes_[pass].phase == Phase::forward && !downloaded_.empty()) share(pass, bytes, window + 1);
    }
    const double uploading = seconds_for(uploaded_in_backward_);
    effect_.seconds +=
        kHiddenTransferCost * uploading +
        stall_seconds(seconds_for(downloaded_in_backward_), std::max(uploading, passes_.backward_seconds(target_)));
    Candidate result{.fix = {.id = "offload_module", .target = process_.modules[target_].name}};
    result.effect = std::move(effect_);
    result.fix.options["block_bytes"] = block_bytes_;
    if (read_only_) result.wanted_flags.emplace_back("read_only");
    if (from_start_) result.wanted_flags.emplace_back("from_start");
    return result;
  }

 private:
  [[nodiscard]] double seconds_for(Bytes bytes) const { return transfer_seconds(bytes, survey_.subject.card); }

  [[nodiscard]] bool is_in_backward(Id op) const {
    return passes_.of(op) != kNone && survey_.phase_of(op) == Phase::backward;
  }

  // The script's checkpointing keeps the copy that its repeated call had. The reentrant kind has no hooks, and its
  // backward belongs to the repeated operators.
  [[nodiscard]] bool is_saved_by_checkpoint(Id user, Id call) const {
    const Id forward = process_.ops[user].forward;
    return call != kNone && is_in_backward(user) && passes_.of(process_.calls[call].first_op) == passes_.of(user) &&
           forward != kNone && !is_in_backward(forward);
  }

  // By PyTorch's own functions, which residency/clipping.py answers without the gradient.
  [[nodiscard]] bool clips(Id op) const {
    const std::string_view name = process_.operators[process_.ops[op].op].name;
    return survey_.phase_of(op) != Phase::optimizer &&
           is_one_of(name.substr(0, name.find('.')),
                     {"aten::_foreach_norm", "aten::_foreach_mul_", "aten::_foreach_clamp_min_",
                      "aten::_foreach_clamp_max_", "aten::_amp_foreach_non_finite_check_and_unscale_"});
  }

  // Weights and gradients of the groups under way.
  [[nodiscard]] Bytes step_window() const {
    return std::max(survey_.subject.share_of_budget(128), passes_.largest_stepped()) * 2 * kGroupsUnderWay;
  }

  // The outermost call around the operator that is of the target or a part of it.
  [[nodiscard]] Id call_around(Id op) const {
    Id found = kNone;
    for (Id call = process_.ops[op].call; call != kNone; call = process_.calls[call].parent) {
      if (process_.calls[call].end != kNone && survey_.is_within(process_.calls[call].module, target_)) found = call;
    }
    return found;
  }

  // The fix finds its module at the next call of any module, unless it watches weights come to the card.
  [[nodiscard]] Id leaves_at(Id block) const {
    const Id allocated = process_.blocks[block].allocated;
    const auto next = std::ranges::upper_bound(process_.calls, allocated, {}, &trace::Call::begin);
    return from_start_ ? allocated : next == process_.calls.end() ? survey_.last_event() : next->begin;
  }

  // As in `model.cuda().half()`.
  void offload_earlier_forms(Id block) {
    for (Id maker = process_.blocks[block].op; maker != kNone; maker = process_.blocks[block].op) {
      const trace::Op& op = process_.ops[maker];
      if (op.call != kNone || process_.operators[op.op].name != "aten::_to_copy" || op.arguments.empty() ||
          op.arguments[0].tensors.empty()) {
        return;
      }
      block = op.arguments[0].tensors[0].block;
      if (block == kNone || survey_.blocks[block].users.back() != maker) return;
      effect_.absent.push_back({block, process_.blocks[block].allocated, kNone});
    }
  }

  // Backward and the optimizer fetch the tensor. Any other operator works on it in host memory.
  void use_outside_calls(Id op, Id block) {
    const Phase phase = survey_.phase_of(op);
    const Bytes bytes = survey_.blocks[block].bytes;
    const Id pass = passes_.of(op);
    if (phase == Phase::setup || phase == Phase::load || phase == Phase::save) return;
    if (phase == Phase::optimizer && !stepped_.emplace(pass, block).second) return;
    effect_.seconds += kSecondsPerFetch;
    if (is_in_backward(op) || phase == Phase::optimizer) uploaded_[pass] += bytes;
    if (is_in_backward(op)) {
      if (bytes > block_bytes_ / kNegligibleShareOfBlock)
        effect_.extra.push_back({bytes, survey_.ops[op].begin, survey_.ops[op].end});
      uploaded_in_backward_ += bytes;
      effect_.uploads.push_back({process_.ops[op].event, seconds_for(bytes)});
    } else {
      effect_.seconds += seconds_for(bytes);
    }
  }

  void download(Id op, Bytes bytes) {
    if (passes_.of(op) != kNone) downloaded_[passes_.of(op)] += bytes;
    downloaded_in_backward_ += bytes;
    effect_.seconds += kSecondsPerFetch;
  }

  void stream(const trace::Call& call, Bytes bytes, Bytes saved) {
    effect_.extra.push_back({std::min(bytes - saved, std::max(block_bytes_, largest_)), call.begin, call.end});
    if (call.first_op < call.end_op && passes_.of(call.first_op) != kNone)
      uploaded_[passes_.of(call.first_op)] += bytes;
    const double moving = seconds_for(bytes), computing = survey_.work({call.first_op, call.end_op}).seconds;
    effect_.seconds += stall_seconds(moving, computing) + (read_only_ ? 0 : moving);
  }

  // Half, or the first few targets would seem to save nothing, and the search would never begin.
  void share(Id pass, Bytes bytes, Bytes cap) {
    effect_.shares.push_back({{bytes / 2, passes_[pass].begin, passes_[pass].end}, cap});
  }

  const Survey& survey_;
  const Process& process_;
  const Passes& passes_;
  Id target_;
  bool from_start_, read_only_ = true;
  Bytes block_bytes_, largest_ = 0, uploaded_in_backward_ = 0, downloaded_in_backward_ = 0;
  std::map<Id, Bytes> used_in_calls_, saved_in_calls_;          // by call
  std::map<Id, Bytes> host_changes_;                            // by event
  std::map<Id, Bytes> uploaded_, downloaded_;                   // by pass
  std::set<std::pair<Id, Id>> stepped_;                         // passes and blocks
  std::map<std::pair<Id, std::string>, Bytes> gradient_bytes_;  // by parameter
  Effect effect_;
};

// Whether memory comes near the budget while weights arrive, before a module's call would let the fix act.
bool crowded_by_arrivals(const Survey& survey) {
  const Process& process = survey.process;
  Bytes live = 0;
  bool arriving = false;
  for (const trace::Event& event : process.events) {
    if (event.kind == trace::Event::Kind::call_begin) arriving = false;
    if (event.kind == trace::Event::Kind::free) live -= survey.blocks[event.index].bytes;
    if (event.kind != trace::Event::Kind::allocate) continue;
    live += survey.blocks[event.index].bytes;
    arriving = arriving || process.blocks[event.index].role == Role::weights;
    if (arriving && live > survey.subject.budget / 10 * 9) return true;
  }
  return false;
}

// The search takes repeated blocks in order. In the order 0, 4, 2, 6, 1... those that stay on the card are evenly
// spaced, and their computing hides the others' copies.
double spread(std::string_view target) {
  unsigned number = 0;
  const std::string_view last = target.substr(target.rfind('.') + 1);
  std::from_chars(last.data(), last.data() + last.size(), number);
  double place = 0;
  for (double digit = 0.5; number != 0; number /= 2, digit /= 2) place += digit * (number % 2);
  return place;
}

// Of tensors from `smallest` up.
void offer_holding(const Survey& survey, Streaming streaming, Holding holding, Bytes smallest, Candidates& candidates) {
  for (std::vector<Id>* blocks : {&holding.frozen, &holding.trained, &holding.gradients})
    std::erase_if(*blocks, [&](Id block) { return survey.blocks[block].bytes < smallest; });
  const Bytes frozen = bytes_of(survey, holding.frozen), trained = bytes_of(survey, holding.trained);
  const Bytes worth_it = survey.subject.budget / kLeastShareOfBudget;
  const auto offer = [&](bool all_parameters, bool gradients) {
    Candidate& candidate = candidates.emplace_back(Streaming(streaming).candidate());
    if (all_parameters) candidate.fix.options["all_parameters"] = true;
    if (gradients) candidate.fix.options["gradients"] = true;
    if (smallest != integer_of("offload_module", "min_bytes")) candidate.fix.options["min_bytes"] = smallest;
    for (const Id part : holding.deepest) candidate.claims.push_back("weights of " + survey.process.modules[part].name);
  };
  if (frozen + trained > survey.subject.budget / kLargeShareOfBudget) streaming.offload_nameless_weights(smallest);
  for (const Id block : holding.frozen) streaming.offload_weight(block);
  if (frozen > worth_it) offer(!holding.any_trained, false);
  if (trained <= worth_it) return;
  for (const Id block : holding.trained) streaming.offload_weight(block);
  offer(true, false);
  if (holding.gradients.empty() || survey.uses_ddp()) return;  // its buckets hold them
  for (const Id block : holding.gradients) streaming.offload_gradient(block);
  offer(true, true);
}

Candidates candidates_in(const Survey& survey) {
  const Passes passes(survey);
  const bool from_start = crowded_by_arrivals(survey);
  Candidates candidates;
  for (const auto& [module, holding] : holdings_of(survey)) {
    const Streaming streaming(survey, passes, module, from_start);
    offer_holding(survey, streaming, holding, integer_of("offload_module", "min_bytes"), candidates);
    if (const Bytes smallest = smallest_worth_copying(survey, holding); smallest > 0)
      offer_holding(survey, streaming, holding, smallest, candidates);
  }
  std::ranges::stable_sort(candidates, {}, [](const Candidate& one) { return spread(one.fix.target); });
  return candidates;
}

}  // namespace

Planning planning() {
  return {.candidates = candidates_in,
          .copies_in = {trace::Phase::forward, trace::Phase::backward, trace::Phase::validation}};
}

}  // namespace oomless::plan::fixes::offload_module

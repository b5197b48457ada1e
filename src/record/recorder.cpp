#include "record/recorder.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <utility>

#include "record/thread.h"
#include "vgpu/machine.h"

namespace oomless::record {
namespace {

using trace::Phase;
using trace::Role;
using trace::format::Activity;

constexpr std::int64_t kPeakPerNegligible = 1 << 16, kMostNegligible = 64 << 10;

std::mutex mutex;
Recorder* current = nullptr;
int generation = 0;

StopRule::Settings stop_settings() {
  StopRule::Settings settings{vgpu::number_in_environment("OOMLESS_STEPS")};
  const char* until = std::getenv("OOMLESS_UNTIL");
  for (const Phase phase : {Phase::validation, Phase::save}) {
    if (until && trace::name(phase) == until) settings.until = phase;
  }
  settings.quick = vgpu::number_in_environment("OOMLESS_QUICK");
  settings.work = vgpu::number_in_environment("OOMLESS_WORK");
  settings.last_step = vgpu::number_in_environment("OOMLESS_LAST_STEP");
  settings.capacity = static_cast<std::int64_t>(vgpu::profile().capacity);
  return settings;
}

std::set<std::int64_t> numbers_in_environment(const char* name) {
  const char* text = std::getenv(name);
  std::istringstream words(text ? text : "");
  return {std::istream_iterator<std::int64_t>(words), std::istream_iterator<std::int64_t>()};
}

// Real numbers need every step, and so does a script that reacts to the allocator's own refusals.
Pace::Settings pace_settings(const StopRule& rule) {
  const bool needs_every_step = vgpu::number_in_environment("OOMLESS_COMPUTE_ALL") || std::getenv("OOMLESS_VERIFY") ||
                                vgpu::number_in_environment("OOMLESS_RAISE_OOM");
  return {rule.looks_ahead() && !needs_every_step && vgpu::number_in_environment("OOMLESS_FAST_FORWARD"),
          numbers_in_environment("OOMLESS_FULL_STEPS"), numbers_in_environment("OOMLESS_FULL_PASSES"),
          vgpu::number_in_environment("OOMLESS_REFRESHES") != 0};
}

Role role_in(Phase phase, const Origin& origin) {
  if (origin.communication) return Role::communication;
  const bool computing = phase == Phase::forward || phase == Phase::backward || phase == Phase::validation;
  return computing ? Role::activations : Role::other;
}

// A process may fork in the middle of a call. The child is still inside it, but its part of the trace has none of it.
void forget_ids_of_parent() {
  Thread& thread = this_thread();
  std::ranges::fill(thread.calls, OpenCall{});
  thread.origin = {};
  thread.last_op = kNone;
  thread.saved_for_next_op.clear();
}

// Waits for the launcher to judge the trace so far, if it wants to and has not yet.
bool launcher_says_stop() {
  using trace::format::Question;
  constexpr useconds_t kPause = 10'000;
  trace::format::Header* header = shared_header();
  Question open = Question::open;
  if (!header || !header->question.compare_exchange_strong(open, Question::asked)) return false;
  while (header->question == Question::asked) ::usleep(kPause);
  return header->question == Question::stop;
}

[[noreturn]] void wait_for_the_end() {
  for (;;) ::pause();
}

}  // namespace

LockedRecorder recorder() {
  static const bool started = [] {
    current = new Recorder;
    ::pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                     [] {
                       current = new Recorder;
                       ++generation;
                       forget_ids_of_parent();
                       mutex.unlock();
                     });
    return true;
  }();
  (void)started;
  return {mutex, current};
}

int recorder_generation() { return generation; }

void halt(std::string_view reason) {
  recorder()->write(Tag::stop, encode(reason));
  recorder()->set_activity(Activity::halted);
  wait_for_the_end();
}

void abandon(std::string_view kind, std::string_view text) {
  recorder()->note(kind, text);
  if (!shared_header()) std::abort();
  shared_header()->abandon = 1;
  wait_for_the_end();
}

Recorder::Recorder() : stop_rule_(stop_settings()), pace_(pace_settings(stop_rule_)) {}

void Recorder::write(Tag tag, const Encoder& fields) {
  if (!passing_ || (tag != Tag::saved && tag != Tag::workspace)) file_.write(tag, fields);
}

Id Recorder::append(Tag tag, const Encoder& fields) {
  write(tag, fields);
  return counts_[static_cast<std::size_t>(tag)]++;
}

Id Recorder::intern(Tag tag, const Encoder& fields) {
  const auto [entry, added] = interned_.try_emplace(static_cast<char>(tag) + fields.bytes());
  if (added) entry->second = append(tag, fields);
  return entry->second;
}

void Recorder::note(std::string_view kind, std::string_view text, std::int64_t value, Id frame, Id block, Id module) {
  const Encoder fields = encode(kind, text, value, frame, block, module);
  if (!passing_) return write(Tag::note, fields);
  if (kind == "guess") guesses_meanwhile_[{frame, std::string(text)}] = stop_rule_.steps();
  intern(Tag::note, fields);
}

void Recorder::note_once(std::string_view kind, std::string_view text, Id frame) {
  intern(Tag::note, encode(kind, text, 0, frame, kNone, kNone));
}

void Recorder::encode_tensor(Encoder& fields, const Tensor& tensor) {
  Id layout = kNone;
  if (tensor.dtype) {
    layout = intern(Tag::layout,
                    encode(tensor.dtype->name, tensor.dtype->item_size).list(tensor.shape).list(tensor.strides));
  }
  Address begin = tensor.address;
  const Block* block = tensor.on_device ? block_at(tensor.address, &begin) : nullptr;
  fields << (block ? block->id : kNone) << layout << static_cast<std::int64_t>(tensor.address - begin)
         << std::int64_t{tensor.requires_grad};
}

Block* Recorder::block_at(Address address, Address* begin) {
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return nullptr;
  auto& [start, block] = *std::prev(next);
  if (address >= start + block.size) return nullptr;
  if (begin) *begin = start;
  return &block;
}

void Recorder::allocated(Address address, int card, std::int64_t stream, std::size_t requested, std::size_t size,
                         const Origin& origin) {
  if (user_ < 0) set_activity(Activity::running);
  const Thread& thread = this_thread();
  Block& block = blocks_[address] = {.serial = serial_++,
                                     .card = card,
                                     .stream = stream,
                                     .requested = requested,
                                     .size = size,
                                     .role = role_in(phase_, origin),
                                     .module = origin.module,
                                     .frame = origin.frame,
                                     .from_backward = in_backward(),
                                     .stands_in = in_backward() && thread.standing_in};
  if (!origin.communication && !block.stands_in) lasting_ += block.lasting = requested;
  if (block.stands_in) stand_in_bytes_ += size;
  if (block.from_backward && pace_.enabled()) {
    young_[block.serial] = address;
    young_bytes_ += size;
  }
  // A plan may keep what it has fetched.
  if (open_watch_ && !(thread.op_depth && thread.inside_oomless)) {
    ++watched_blocks_[block.watch = open_watch_];
    watched_bytes_ += size;
  }
  allocated_[card] += size;
  total_ += size;
  last_emptied_card_ = -1;
  if (pace_.enabled()) pace_.saw_too_late(0, total_ - stand_in_bytes_);
  if (passing_) return;
  block.id = write_allocation(address, block, origin.op);
  if (total_ > peak_) {
    peak_ = total_;
    set_scale();
  }
  if (trace::format::Header* header = shared_header()) {
    if (allocated_[card] > header->peak) header->peak = allocated_[card];
    if (allocated_[card] > static_cast<std::int64_t>(vgpu::profile().capacity)) announce_failure();
  }
}

Id Recorder::write_allocation(Address address, const Block& block, Id op) {
  return append(Tag::allocate, encode(block.card, address, block.stream, block.requested, block.size, op, block.frame,
                                      block.module, block.role));
}

void Recorder::announce_failure() {
  trace::format::Header* header = shared_header();
  if (vgpu::number_in_environment("OOMLESS_ENDS_WHEN_FULL")) stop_rule_.will_not_do();
  if (std::exchange(failed_, true) || !header || header->failure_step) return;
  header->failure_phase = static_cast<std::uint32_t>(phase_);
  header->failure_step = stop_rule_.steps() + 1;
}

void Recorder::freed(Address address) {
  const auto node = blocks_.extract(address);
  if (!node) return;
  Block& block = node.mapped();
  if (block.id != kNone && passing_) freed_meanwhile_.push_back(block);
  if (!passing_) write(Tag::free, encode(block.id));
  if (young_.erase(block.serial)) young_bytes_ -= block.size;
  if (block.stands_in) stand_in_bytes_ -= block.size;
  stop_watching(block);
  allocated_[block.card] -= block.size;
  total_ -= block.size;
  floor_ = std::min(floor_, lasting_ -= block.lasting);
  last_emptied_card_ = -1;
}

void Recorder::reserved(int card, std::size_t bytes) {
  if (passing_ || std::exchange(reserved_[card], bytes) == static_cast<std::int64_t>(bytes)) return;
  write(Tag::reserve, encode(card, bytes));
  set_scale();
}

void Recorder::host_changed(std::int64_t bytes, std::int64_t pinned) {
  if (!passing_ || bytes > host_peak_) write(Tag::host, encode(bytes, pinned));
  host_peak_ = std::max(host_peak_, bytes);
}

void Recorder::emptied_cache(int card) {
  if (passing_) {
    emptied_meanwhile_.insert(card);
  } else if (std::exchange(last_emptied_card_, card) != card) {
    write(Tag::empty_cache, encode(card));
  }
}

void Recorder::refused(int card, std::size_t requested, std::size_t reserved, const Origin& origin, bool granted) {
  if (passing_) return;  // the replay judges the run from the first gap on
  if (granted) announce_failure();
  write(Tag::failure, encode(card, requested, allocated_[card], reserved, origin.frame, origin.op, granted));
}

void Recorder::tag(Address address, Role role, Id module, std::string_view name, bool optional) {
  Block* block = block_at(address);
  if (!block) return;
  // Many tensors may share a block, as in a flat buffer: the first with an owner names it.
  if (block->tagged && (block->role < role || (block->role == role && (module == kNone || block->module != kNone))))
    return;
  std::tie(block->role, block->module, block->tagged) = std::tuple(role, module, true);
  if (block->id != kNone) write(Tag::role, encode(block->id, role, module, name, optional));
}

void Recorder::enter(Phase phase) {
  if (std::exchange(phase_, phase) == phase) return;
  if (!passing_) write(Tag::phase, encode(phase));
  stop_rule_.entered(phase);
  if (shared_header()) shared_header()->phase = static_cast<std::uint32_t>(phase);
}

void Recorder::saw_shapes(const Tensor& tensor) {
  if (phase_ != Phase::forward || tensor.bytes() < negligible_bytes_) return;
  std::uint64_t hash = 1;
  for (const std::int64_t extent : tensor.shape) hash = (hash ^ hash >> 31 ^ extent) * 0x100000001b3 + 1;
  pass_shapes_ += hash;  // in any order, as DataParallel's threads interleave
}

// An epoch's last step may accumulate fewer passes than the others. That is no change of shape.
void Recorder::close_pass() {
  const std::uint64_t shapes = std::exchange(pass_shapes_, 0);
  if (passes_in_step_.insert(shapes).second) step_shapes_ += shapes;
}

void Recorder::saw_module(Id module) {
  const auto index = static_cast<std::size_t>(module);
  if (index >= modules_seen_.size()) modules_seen_.resize(2 * index + 1);
  new_module_ = new_module_ || !modules_seen_[index];
  modules_seen_[index] = true;
}

StopRule::Decision Recorder::backward_ended() {
  passing_ ? write(Tag::passed_over, encode(0, 1)) : write(Tag::backward_end, {});
  close_pass();
  return stop_rule_.backward_ended();
}

StopRule::Decision Recorder::step_ended() {
  close_pass();
  passes_in_step_.clear();
  passing_ ? write(Tag::passed_over, encode(1, 0)) : write(Tag::step_end, {});
  // A masked loss selects another few elements in every step, which says nothing about the step's size.
  if (stop_rule_.steps() == 0) negligible_bytes_ = std::min<std::size_t>(peak_ / kPeakPerNegligible, kMostNegligible);
  const bool in_full = std::exchange(step_in_full_, true);
  StopRule::Decision decision =
      stop_rule_.step_ended({std::exchange(step_shapes_, 0), peak_, std::exchange(floor_, lasting_), in_full});
  age_backward_blocks();
  if (!decision && rank_ <= 0 && stop_rule_.may_be_given_up() && launcher_says_stop()) {
    stop_rule_.will_not_do();
    decision = stop_rule_.once_settled(in_full);
  }
  pace_.step_ended(stop_rule_.may_pass_over());
  start_passing_if_due();
  if (stop_rule_.shapes_vary()) note_once("shapes_vary", "");
  if (shared_header() && rank_ <= 0) {
    shared_header()->step = stop_rule_.steps();
    shared_header()->settled = stop_rule_.has_settled();
  }
  return with_other_ranks(std::move(decision));
}

// Ranks that pass over steps do not keep pace with each other. Each goes on to the step at which the first stopped.
StopRule::Decision Recorder::with_other_ranks(StopRule::Decision decision) const {
  if (rank_ < 0 || !shared_header()) return decision;
  std::atomic<std::uint32_t>& last_step = shared_header()->last_step;
  const auto steps = static_cast<std::uint32_t>(std::max(stop_rule_.steps(), 1));
  std::uint32_t known = last_step;
  if (!decision)
    return known && steps >= known ? StopRule::Stop{std::string(trace::format::kStoppedWithAnotherRank)} : decision;
  while (decision->ends_every_rank && (!known || steps < known) && !last_step.compare_exchange_weak(known, steps)) {
  }
  return decision;
}

StopRule::Decision Recorder::pass_ended(bool may_train) {
  const bool new_peak = std::exchange(peak_at_last_pass_, peak_) < peak_;
  pace_.pass_began();
  if (passing_) write(Tag::passed_over, encode(0, 0));  // a sign of life
  StopRule::Decision decision =
      stop_rule_.pass_ended(std::exchange(new_module_, false) || new_peak, may_train, lasting_);
  return decision ? with_other_ranks(std::move(decision)) : decision;
}

void Recorder::identify(int rank, const Encoder& fields) {
  rank_ = rank;
  write(Tag::identity, fields);
  if (rank >= 0) set_activity(Activity::running);
}

void Recorder::set_activity(Activity activity) {
  trace::format::Header* header = shared_header();
  if (!header || (user_ < 0 && activity == Activity::exited)) return;
  if (user_ < 0) {
    user_ = static_cast<int>(header->users++ % header->by_user.size());
    if (header->step) note("began_after_steps", "", header->step);
  }
  header->by_user[user_] = activity;
  if (rank_ >= 0) header->by_rank[rank_ % header->by_rank.size()] = activity;
}

}  // namespace oomless::record

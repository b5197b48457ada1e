#include "timeline/simulation.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "timeline/engine.h"
#include "timeline/issue_order.h"
#include "timeline/operator_time.h"
#include "timeline/ordering.h"
#include "timeline/pinned_pool.h"

namespace oomless::timeline {
namespace {

using trace::Event;
using trace::Memory;
using trace::Phase;
using trace::Request;
using trace::StreamCall;

// The host's time for a view, for one tensor of a list, and for a record or a wait.
constexpr double kViewSeconds = 2e-6, kListedTensorSeconds = 0.5e-6, kCallSeconds = 2e-6;
// What a plan's Python spends around one copy; benchmarks/scheduler_time.py measures them.
constexpr double kScheduledCopySeconds = 52e-6, kSteppedCopySeconds = 20e-6, kStagedCopySeconds = 39e-6;
constexpr double kShortestKernelSeconds = 2e-6, kLinkLatencySeconds = 5e-6;
constexpr double kHostBytesPerSecond = 30e9, kPinningBytesPerSecond = 3e9;
// The driver stages pageable memory through a buffer, with one thread. What it downloads is mostly new memory, whose
// pages fault.
constexpr double kPageableUpBytesPerSecond = 10e9, kPageableDownBytesPerSecond = 3e9;
// An upload of up to this size travels in its stream's queue, like a launch, and not through a copy engine:
// https://forums.developer.nvidia.com/t/64kb-gotcha/35190
constexpr Bytes kLargestInlineUpload = 64 << 10;
// The host blocks when so many launches are waiting on one stream.
constexpr std::size_t kQueueDepth = 1024;

struct Seconds {
  double value = 0;
  void join(const Seconds& other) { value = std::max(value, other.value); }
};

struct Step {
  StepTime time;
  double begin = 0;
  std::size_t first_span = 0, end_span = 0;
  bool is_partial = false, does_more = false;  // a part was passed over; it validates, saves or loads

  [[nodiscard]] auto flaws() const {
    return std::tuple(is_partial, does_more, time.number == 1, time.passes_repeated > 0);
  }
};

// Adds `times` the difference of `after` and `before`.
void repeat(StepTime& sum, const StepTime& before, const StepTime& after, std::int64_t times) {
  for (const auto seconds :
       {&StepTime::seconds, &StepTime::host_seconds, &StepTime::compute_seconds, &StepTime::upload_seconds,
        &StepTime::download_seconds, &StepTime::starved_seconds, &StepTime::scheduler_seconds}) {
    sum.*seconds += (after.*seconds - before.*seconds) * static_cast<double>(times);
  }
  for (const auto count :
       {&StepTime::uploaded, &StepTime::downloaded, &StepTime::unseen_kernels, &StepTime::collectives})
    sum.*count += (after.*count - before.*count) * times;
  sum.passes_repeated += times;
}

enum class Detail : std::uint8_t { totals, spans, free_scheduler };

class Simulation {
 public:
  Simulation(const trace::Process& process, int device, const Card& card, Detail detail)
      : process_(process),
        device_(device),
        card_(card),
        detail_(detail),
        routing_(process),
        order_(process.streams),
        queues_(process.streams.size()) {}

  std::optional<SimulatedStep> run() && {
    in_issue_order(
        process_, [&](Id event) { on_event(process_.events[event]); },
        [&](Id call) { on_call(process_.stream_calls[call]); });
    if (steps_.empty()) return std::nullopt;
    const auto fewest = std::ranges::min(steps_, {}, &Step::flaws).flaws();
    std::erase_if(steps_, [&](const Step& step) { return step.flaws() != fewest; });
    // Of two, the later is the more settled.
    if (steps_.size() > 2) std::ranges::stable_sort(steps_, {}, [](const Step& step) { return step.time.seconds; });
    return result_of(steps_[steps_.size() / 2]);
  }

 private:
  [[nodiscard]] SimulatedStep result_of(const Step& step) const {
    SimulatedStep result{step.time,
                         {spans_.begin() + static_cast<std::ptrdiff_t>(step.first_span),
                          spans_.begin() + static_cast<std::ptrdiff_t>(step.end_span)}};
    result.more_pinned = pinned_.added();
    if (result.spans.empty()) return result;
    const double origin = std::min(step.begin, std::ranges::min(result.spans, {}, &Span::begin).begin);
    for (Span& span : result.spans) std::tie(span.begin, span.end) = std::pair(span.begin - origin, span.end - origin);
    result.begin = step.begin - origin;
    return result;
  }

  // When all that has been issued is done.
  [[nodiscard]] double finish() const { return std::max(finish_, order_.host.value); }

  void begin_step() {
    step_ = {.begin = finish(), .first_span = spans_.size()};
    passes_.clear();
    for (auto& [key, engine] : engines_) engine.forget_before(order_.host.value);
  }

  [[nodiscard]] StepTime so_far() const {
    StepTime time = step_.time;
    time.seconds += finish() - step_.begin;
    return time;
  }

  void on_event(const Event& event) {
    if (std::exchange(phase_, event.phase) == Phase::setup && phase_ != Phase::setup && !has_begun_) {
      has_begun_ = true;
      begin_step();
    }
    if (event.kind == Event::Kind::op) {
      step_.does_more = step_.does_more || phase_ >= Phase::validation;
      run_operator(event.index);
    } else if (event.kind == Event::Kind::allocate) {
      has_workspace_ = has_workspace_ || process_.blocks[event.index].optional;
    } else if (event.kind == Event::Kind::workspace) {
      if (!std::exchange(has_workspace_, false)) starve(event);
    } else if (event.kind == Event::Kind::backward_end) {
      passes_.push_back(so_far());
    } else if (event.kind == Event::Kind::step_end) {
      step_.time = so_far();
      step_.time.number = event.step;
      step_.end_span = spans_.size();
      steps_.push_back(step_);
      begin_step();
    } else if (is_gap(process_, event)) {
      pass_over(event.index);
    }
  }

  // The two notes of a gap count the steps and the backward passes in it.
  void pass_over(Id note) {
    const std::int64_t steps = process_.notes[note].value;
    const std::int64_t passes = note + 1 < process_.notes.size() ? process_.notes[note + 1].value : 0;
    if (steps == 0 && passes > 0 && passes < 1 << 20 && !passes_.empty()) {
      repeat(step_.time, passes_.size() > 1 ? passes_[passes_.size() - 2] : StepTime{}, passes_.back(), passes);
    } else {
      if (steps) begin_step();
      step_.is_partial = true;
    }
  }

  void add_span(Lane lane, double begin, double end, Id op, Id stream, Bytes bytes) {
    if (detail_ == Detail::spans && end > begin) spans_.push_back({lane, phase_, begin, end, op, stream, bytes});
  }

  void spend_on_host(double seconds, Id op) {
    add_span(Lane::host, order_.host.value, order_.host.value + seconds, op, kNone, 0);
    order_.host.value += seconds;
    step_.time.host_seconds += seconds;
  }

  // Returns when it ends.
  double occupy(Lane lane, Id stream, double ready, double seconds, Id op, Bytes bytes) {
    const int device = process_.streams[stream].device;
    const bool is_counted = device == device_;
    if (is_counted) {
      StepTime& time = step_.time;
      (lane == Lane::compute  ? time.compute_seconds
       : lane == Lane::upload ? time.upload_seconds
                              : time.download_seconds) += seconds;
      (lane == Lane::upload ? time.uploaded : time.downloaded) += bytes;
    }
    return engines_[{device, lane}].occupy(ready, seconds, [&](double begin, double end) {
      if (is_counted) add_span(lane, begin, end, op, stream, std::exchange(bytes, 0));
    });
  }

  // Returns when the stream can begin it.
  double launch(Id stream) {
    std::deque<double>& queue = queues_[stream];
    if (queue.size() >= kQueueDepth) {
      order_.host.join({queue.front()});
      queue.pop_front();
    }
    return order_.next_on(stream).value;
  }

  void ends_at(Id stream, double end) {
    order_.next_on(stream).join({end});
    finish_ = std::max(finish_, end);
  }

  void queued(Id stream, double end) {
    ends_at(stream, end);
    queues_[stream].push_back(end);
  }

  void run_operator(Id id) {
    const trace::Op& op = process_.ops[id];
    const trace::Operator& kind = process_.operators[op.op];
    if (!has_kernel(kind)) return spend_on_host(kViewSeconds, id);
    double listed = 0;
    for (const trace::Argument& argument : op.arguments) {
      if (argument.kind == trace::Argument::Kind::tensors) listed += static_cast<double>(argument.tensors.size());
    }
    spend_on_host(kLaunchSeconds + listed * kListedTensorSeconds, id);
    const Id stream = routing_.route(op, routing_.device_of(id)).stream;
    if (stream == kNone || (routing_.transfers(id) && is_copy(kind))) return;
    follows_list_ = listed > 0;
    const double ready = launch(stream);
    const double seconds = std::max(kShortestKernelSeconds, kernel_work(process_, op, card_).seconds);
    kernel_ = {id, ready};
    queued(stream, occupy(Lane::compute, stream, ready, seconds, id, 0));
  }

  // A run that does not fit is timed as on a card that is large enough.
  void starve(const Event& workspace) {
    if (kernel_.first == kNone || !process_.failures.empty()) return;
    const trace::Op& op = process_.ops[kernel_.first];
    const Id stream = routing_.route(op, workspace.device).stream;
    const double lost = seconds_lost_without_workspace(process_, op, card_);
    if (stream == kNone || lost <= 0) return;
    ends_at(stream, occupy(Lane::compute, stream, order_.next_on(stream).value, lost, kernel_.first, 0));
    if (workspace.device != device_) return;
    step_.time.starved_seconds += lost;
    step_.time.largest_starved = std::max(step_.time.largest_starved, workspace.bytes);
  }

  [[nodiscard]] Bytes traffic(const trace::Operand& operand) const {
    return operand.layout == kNone ? operand.bytes : std::min(operand.bytes, process_.layouts[operand.layout].bytes());
  }

  // Moves whichever of the call's operands are on the host, and returns when that ends.
  double cross_link(const StreamCall& call, double ready) {
    double end = ready;
    for (const auto& [operand, lane] : {std::pair(&call.source, Lane::upload), {&call.target, Lane::download}}) {
      if (operand->memory < Memory::pinned) continue;
      const Bytes bytes = traffic(*operand);
      double seconds = transfer_seconds(bytes, card_);
      if (operand->memory == Memory::pageable) {
        seconds = std::max(seconds, static_cast<double>(bytes) / (lane == Lane::upload ? kPageableUpBytesPerSecond
                                                                                       : kPageableDownBytesPerSecond));
      }
      if (call.request == Request::copy) seconds += kLinkLatencySeconds;
      if (call.request == Request::copy && lane == Lane::upload && bytes <= kLargestInlineUpload) {
        if (process_.streams[call.stream].device == device_) step_.time.uploaded += bytes;
        end = std::max(end, ready + seconds);
      } else {
        end = std::max(end, occupy(lane, call.stream, ready, seconds, call.op, bytes));
      }
    }
    return end;
  }

  // PyTorch's optimizers step a group by operators on lists. Any other loop is followed operator by operator.
  [[nodiscard]] double scheduling_seconds(const StreamCall& call) const {
    const bool is_in_call = call.op != kNone && process_.ops[call.op].call != kNone;
    if (is_in_call || phase_ == Phase::backward) return kScheduledCopySeconds;
    return phase_ == Phase::optimizer && follows_list_ ? kSteppedCopySeconds : kStagedCopySeconds;
  }

  void copy(const StreamCall& call) {
    const bool is_scheduled = call.by_plan && detail_ != Detail::free_scheduler;
    const double scheduling = scheduling_seconds(call);
    spend_on_host(is_scheduled ? scheduling : kCallSeconds, call.op);
    if (is_scheduled) step_.time.scheduler_seconds += scheduling;
    const double ready = launch(call.stream);
    if (call.source.memory < Memory::pinned && call.target.memory < Memory::pinned) {
      const double seconds = kShortestKernelSeconds + memory_seconds(call.source.bytes + call.target.bytes, card_);
      return queued(call.stream, occupy(Lane::compute, call.stream, ready, seconds, call.op, 0));
    }
    const double end = cross_link(call, ready);
    queued(call.stream, end);
    for (const trace::Operand* operand : {&call.source, &call.target}) {
      if (call.by_plan && operand->memory == Memory::pinned) pinned_.copied(operand->offset, end);
    }
    const bool is_staged = call.source.memory == Memory::pageable && call.source.bytes > kLargestInlineUpload;
    if (is_staged || call.target.memory == Memory::pageable) order_.host.join({end});
  }

  // The kernel computes while its bytes cross the link, and ends with the slower of the two.
  void mapped_access(const StreamCall& call) {
    const bool is_priced_as_copy =
        call.op != kNone && routing_.transfers(call.op) && is_copy(process_.operators[process_.ops[call.op].op]);
    if (is_priced_as_copy) return;
    const double ready = kernel_.first == call.op ? kernel_.second : order_.next_on(call.stream).value;
    ends_at(call.stream, cross_link(call, ready));
  }

  void on_call(const StreamCall& call) {
    switch (call.request) {
      case Request::copy:
        return copy(call);
      case Request::mapped_access:
        return mapped_access(call);
      case Request::collective:
        ++step_.time.collectives;
        spend_on_host(kLaunchSeconds, call.op);
        return queued(call.stream, cross_link(call, launch(call.stream)));
      case Request::unseen_kernel:
        ++step_.time.unseen_kernels;
        return spend_on_host(kLaunchSeconds, kNone);
      case Request::host_work:
        return spend_on_host(static_cast<double>(call.source.bytes) / kHostBytesPerSecond, call.op);
      case Request::disk_access:
        step_.time.disk_read += call.target.bytes;
        step_.time.disk_written += call.source.bytes;
        return spend_on_host(disk_seconds(call.target.bytes, call.source.bytes), call.op);
      case Request::pin:
        return spend_on_host(static_cast<double>(call.target.bytes) / kPinningBytesPerSecond, call.op);
      case Request::hand_out_pinned:
        return pinned_.hand_out(call.target, order_.host.value);
      case Request::unpin:
        return order_.wait_for_everything();
      case Request::record:
      case Request::stream_waits:
        spend_on_host(kCallSeconds, call.op);
        [[fallthrough]];
      default:
        return order_.follow(call);
    }
  }

  const trace::Process& process_;
  const int device_;
  const Card& card_;
  const Detail detail_;
  const Routing routing_;
  Ordering<Seconds> order_;
  std::map<std::pair<int, Lane>, Engine> engines_;  // by device
  std::vector<std::deque<double>> queues_;          // by stream: when its last launches end
  std::pair<Id, double> kernel_{kNone, 0};          // the last operator with a kernel, and when that could begin
  double finish_ = 0;
  bool has_workspace_ = false;  // for the convolution that is about to run
  bool follows_list_ = false;   // the last kernel took a list of tensors
  PinnedPool pinned_;

  Phase phase_ = Phase::setup;
  bool has_begun_ = false;
  Step step_;
  std::vector<StepTime> passes_;  // the step so far, at the end of each of its backward passes
  std::vector<Step> steps_;
  std::vector<Span> spans_;
};

}  // namespace

std::optional<SimulatedStep> simulate(const trace::Process& process, int device, const Card& card, bool with_spans) {
  if (process.streams.empty() || card.memory_gb_per_s <= 0 || card.fp32_tflops <= 0 || card.pcie_lanes <= 0)
    return std::nullopt;
  std::optional<SimulatedStep> step =
      Simulation(process, device, card, with_spans ? Detail::spans : Detail::totals).run();
  if (!step || step->time.scheduler_seconds == 0) return step;
  if (const auto unhindered = Simulation(process, device, card, Detail::free_scheduler).run())
    step->time.scheduler_delay_seconds = std::max(step->time.seconds - unhindered->time.seconds, 0.0);
  return step;
}

}  // namespace oomless::timeline

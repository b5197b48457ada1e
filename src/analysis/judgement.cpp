#include "analysis/judgement.h"

#include <algorithm>

#include "allocator/replay.h"
#include "analysis/analyse.h"
#include "analysis/usage.h"

namespace oomless::analysis {
namespace {

using allocator::Request;
using trace::Event;
using trace::Id;
using trace::kNone;

// Growth so slow that the card lasts longer than this is reported, and is no failure.
constexpr std::int64_t kLongestRun = 1'000'000;

// A refusal that was raised counts only if the script did not go on after it.
const trace::Failure* final_failure(const trace::Trace& trace, const trace::Process& process, int device) {
  const trace::Failure* raised = nullptr;
  for (const trace::Failure& failure : process.failures) {
    if (failure.device != device) continue;
    if (failure.block != kNone || trace.imported) return &failure;
    raised = &failure;
  }
  if (!raised) return nullptr;
  const auto went_on = [&](const Event& event) {
    return event.kind == Event::Kind::step_end || event.kind == Event::Kind::backward_end ||
           (event.kind == Event::Kind::note && process.notes[event.index].kind == "finished");
  };
  const bool recovered = !process.stop_reason.empty() ||
                         std::any_of(process.events.begin() + raised->event, process.events.end(), went_on);
  return recovered ? nullptr : raised;
}

Oom oom_at(const trace::Process& process, const Device& device, Id event) {
  Oom oom{device.index, device.process};
  oom.event = event;
  oom.step = process.events[event].step;
  oom.phase = process.events[event].phase;
  oom.backward_passes =
      static_cast<int>(std::count_if(process.events.begin(), process.events.begin() + event,
                                     [](const Event& each) { return each.kind == Event::Kind::backward_end; }));
  return oom;
}

void blame(const trace::Process& process, Id block, Oom& oom) {
  if (block != kNone) {
    oom.block = block;
    oom.op = process.blocks[block].op;
    oom.frame = process.blocks[block].frame;
    oom.module = process.blocks[block].module;
  } else if (oom.op != kNone && process.ops[oom.op].call != kNone) {
    oom.module = process.calls[process.ops[oom.op].call].module;
  }
  oom.place = place_of(process, oom.frame);
}

Oom from_failure(const trace::Process& process, const Device& device, const trace::Failure& failure) {
  Oom oom = oom_at(process, device, failure.event);
  oom.requested = failure.requested;
  oom.allocated = failure.allocated;
  oom.reserved = failure.reserved;
  oom.op = failure.op;
  oom.frame = failure.frame;
  blame(process, failure.block, oom);
  return oom;
}

Oom from_replay(const trace::Process& process, const Device& device, const Request& request,
                const allocator::Refusal& refusal) {
  Oom oom = oom_at(process, device, request.event == kNone ? 0 : request.event);
  oom.requested = request.bytes;
  oom.allocated = refusal.allocated;
  oom.reserved = refusal.reserved;
  blame(process, request.kind == Request::Kind::allocate && request.id < process.blocks.size() ? request.id : kNone,
        oom);
  return oom;
}

Oom from_growth(const trace::Process& process, const Device& device, const Growth& growth) {
  Oom oom = oom_at(process, device, device.peak_event);
  const Id block = process.events[device.peak_event].index;
  oom.extrapolated = true;
  oom.step = growth.full_at_step;
  oom.requested = process.blocks[block].requested;
  oom.allocated = std::max<Bytes>(device.capacity - device.required + device.peak_allocated - oom.requested, 0);
  oom.reserved = std::max<Bytes>(device.capacity - device.outside, oom.allocated);
  blame(process, block, oom);
  return oom;
}

// PyTorch's own requests are exact. What is modelled is the context, NCCL, and which cuDNN engine runs; each share
// is the error seen against published figures (docs/accuracy.md).
Bytes uncertainty_of(const trace::Trace& trace, const trace::Process& process, const Device& device) {
  Bytes context = 0, nccl = 0, workspace = 0;
  for (const Event& event : process.events) {
    if (event.device != device.recorded_index || event.bytes < 0) continue;
    if (event.kind == Event::Kind::workspace) workspace = std::max(workspace, event.bytes);
    if (event.kind != Event::Kind::outside) continue;
    if (event.index == static_cast<Id>(trace::Outside::context)) context += event.bytes;
    if (event.index == static_cast<Id>(trace::Outside::nccl)) nccl += event.bytes;
  }
  for (const Guest& guest : device.guests) context += guest.copies * guest.context;
  const Bytes placement = device.peak_allocated / (device.model_agrees ? 100 : 50);
  return context / (trace.card.context_measured ? 3 : 2) + nccl + std::min(workspace / 4, device.required / 20) +
         placement;
}

}  // namespace

std::optional<Oom> judge(const trace::Trace& trace, Device& device) {
  const trace::Process& process = trace.processes[device.process];
  const trace::Failure* failure = final_failure(trace, process, device.recorded_index);
  std::optional<Oom> oom;
  if (failure) oom = from_failure(process, device, *failure);
  if (trace.imported) {
    device.required = device.peak_reserved + (failure ? failure->requested : 0);
    device.fits = !oom;
    return oom;
  }

  Bytes guests = 0;
  for (const Guest& guest : device.guests) guests += guest.copies * (guest.context + guest.reserved);
  std::vector<Request> requests = allocator::requests_of(process, device.recorded_index);
  if (failure && failure->block == kNone) {  // the run ended here, so this is all that is known of its need
    std::erase_if(requests, [&](const Request& request) { return request.event >= failure->event; });
    requests.push_back(
        {Request::Kind::allocate, static_cast<Id>(process.blocks.size()), failure->requested, 0, failure->event});
  }
  if (guests) requests.insert(requests.begin(), {Request::Kind::outside, kNone, guests});
  device.outside += guests;

  // The real allocator has judged this process alone; the model adds what others leave on the card.
  const auto settings = allocator::Settings::parse(process.allocator_settings);
  const auto refusal = allocator::replay(requests, settings, device.capacity).refusal;
  const bool outside_refused = refusal && requests[refusal->request].kind == Request::Kind::outside;
  if (refusal && (guests || outside_refused)) oom = from_replay(process, device, requests[refusal->request], *refusal);
  device.required = allocator::required_capacity(requests, settings, device.capacity);
  device.required =
      oom ? std::max(device.required, device.capacity + kMiB) : std::min(device.required, device.capacity);
  device.model_agrees = allocator::model_agrees(process, device.recorded_index, device.capacity);
  device.uncertainty = uncertainty_of(trace, process, device);

  // A script that ended by itself has shown all of its growth.
  const std::optional<Bytes> per_step = steady_growth(process, device.recorded_index);
  if (per_step && !process.stop_reason.empty()) {
    const std::int64_t steps = process.events.back().step - (process.events.back().kind != Event::Kind::step_end);
    const Growth growth{*per_step, oom ? oom->step : steps + (device.capacity - device.required) / *per_step + 1};
    device.growth = growth;
    if (!oom && growth.full_at_step <= kLongestRun) oom = from_growth(process, device, growth);
  }
  device.fits = !oom;
  return oom;
}

}  // namespace oomless::analysis

// Memory that is no tensor of the training: the allocator's waste, libraries, other processes and the host.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "allocator/replay.h"
#include "analysis/analyse.h"
#include "analysis/causes/rules.h"

namespace oomless::analysis::causes {
namespace {

using trace::Block;
using trace::Event;

// Another rank has a card of its own. A process with only a context, such as a loader's worker, needs none.
bool is_stray(const Guest& guest) { return guest.rank >= 0 || guest.reserved <= 2 * kMiB; }

Place first_use(const Evidence& evidence, const Guest& guest) {
  const trace::Process& process = evidence.trace.processes[guest.process];
  const auto block =
      std::ranges::find_if(process.blocks, [&](const Block& at) { return at.device == evidence.device.index; });
  return block == process.blocks.end() ? Place{} : place_of(process, block->frame);
}

}  // namespace

Finding fragmentation(const Evidence& evidence) {
  const Device& device = evidence.device;
  const bool known = device.capacity > 0;
  const Bytes waste = (known ? device.required - device.outside : device.peak_reserved) - device.peak_allocated;
  const bool tensors_fit = known && device.peak_allocated <= evidence.room();
  if (evidence.leaks() || waste <= 0 || (!tensors_fit && (known || waste < device.peak_reserved / 7)))
    return std::nullopt;

  Cause cause{.id = "fragmentation", .bytes = waste, .place = evidence.oom ? evidence.oom->place : Place{}};
  if (!known) {
    cause.text = fmt::format(
        "The allocator reserves {} more than the tensors ever take. It gives back whole segments "
        "when the card is full, but not the gaps between live tensors.",
        format_bytes(waste));
    cause.helps = {"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."};
    return cause;
  }
  cause.text = fmt::format(
      "The tensors themselves would fit: they peak at {}. The allocator needs {} more, for gaps "
      "between live tensors that are too small for the next request.",
      format_bytes(device.peak_allocated), format_bytes(waste));
  allocator::Settings settings = allocator::Settings::parse(evidence.process.allocator_settings);
  if (!std::exchange(settings.expandable_segments, true)) {
    const auto requests = allocator::requests_of(evidence.process, device.recorded_index);
    Bytes guests = 0;
    for (const Guest& guest : device.guests) guests += guest.copies * (guest.context + guest.reserved);
    const bool fits = !allocator::replay(requests, settings, device.capacity - guests).refusal;
    (fits ? cause.helps : cause.does_not_help)
        .push_back(fmt::format("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True{}.",
                               fits ? ": replayed with it, the run fits" : " alone"));
  }
  cause.does_not_help.emplace_back("empty_cache(): PyTorch does that itself before it gives up.");
  return cause;
}

Finding workspace(const Evidence& evidence) {
  const Holding held =
      evidence.live_at(evidence.peak.event, [](const Block& block) { return block.role == Role::workspace; });
  if (held.bytes == 0 || held.bytes < evidence.peak.allocated / 8) return std::nullopt;
  return Cause{
      .id = "workspace",
      .bytes = held.bytes,
      .place = held.place,
      .text = fmt::format("Libraries hold {} of scratch space, in {}. cuBLAS keeps one for each thread and stream "
                          "that multiplies matrices.",
                          format_bytes(held.bytes), format_plural(std::ssize(held.blocks), "workspace")),
      .helps = {"A smaller CUBLAS_WORKSPACE_CONFIG (:4096:2 is 8 MiB each), or fewer streams."}};
}

Finding stray_context(const Evidence& evidence) {
  Cause cause{.id = "stray_context"};
  int count = 0;
  Bytes tensors = 0;
  for (const Guest& guest : evidence.device.guests) {
    if (!is_stray(guest)) continue;
    count += guest.copies;
    tensors += guest.copies * guest.reserved;
    cause.bytes += guest.copies * (guest.context + guest.reserved);
    if (cause.place.file.empty()) cause.place = first_use(evidence, guest);
  }
  if (count == 0) return std::nullopt;
  cause.text = fmt::format(
      "{} GPU {} without needing it, and {} there: a CUDA context each{}. That is why this card is "
      "fuller than the others.",
      format_plural(count, "other process touches", "other processes touch"), evidence.device.index,
      fmt::format("{} {}", count == 1 ? "leaves" : "leave", format_bytes(cause.bytes)),
      tensors > 2 * kMiB * count ? fmt::format(", and {} of tensors", format_bytes(tensors)) : "");
  cause.helps = {
      "torch.cuda.set_device(local_rank) before any other CUDA call, and torch.load(..., map_location='cpu')."};
  return cause;
}

Finding other_process(const Evidence& evidence) {
  Cause cause{.id = "other_process"};
  int count = 0;
  for (const Guest& guest : evidence.device.guests) {
    if (is_stray(guest)) continue;
    count += guest.copies;
    cause.bytes += guest.copies * (guest.context + guest.reserved);
    if (cause.place.file.empty()) cause.place = first_use(evidence, guest);
  }
  if (count > 0) {
    cause.text = fmt::format("{} of the same command {} of this card at the same time.",
                             format_plural(count, "other process", "other processes"),
                             fmt::format("{} {}", count == 1 ? "holds" : "hold", format_bytes(cause.bytes)));
    cause.helps = {"Giving each process its own card with CUDA_VISIBLE_DEVICES, or running them in turn."};
    return cause;
  }
  Bytes direct = 0;
  for (const Event& event : evidence.process.events) {
    const bool is_direct = event.kind == Event::Kind::outside && event.index == static_cast<Id>(trace::Outside::direct);
    if (is_direct && event.device == evidence.device.recorded_index)
      cause.bytes = std::max(cause.bytes, direct += event.bytes);
  }
  if (cause.bytes == 0 || cause.bytes < evidence.device.capacity / 20) return std::nullopt;
  cause.text = fmt::format(
      "Another library in this process takes {} straight from the driver. PyTorch can neither use "
      "that memory nor count it.",
      format_bytes(cause.bytes));
  cause.helps = {"Limiting that library's memory pool, or keeping it off the GPU."};
  return cause;
}

Finding host_ram(const Evidence& evidence) {
  const Host& host = evidence.result.host;
  if (!host.limit || host.peak <= *host.limit) return std::nullopt;
  int ranks = 0;
  for (const trace::Process& process : evidence.trace.processes) {
    if (process.rank >= 0 && process.attempt == evidence.process.attempt) ranks += process.stands_for;
  }
  Cause cause{.id = "host_ram", .bytes = host.peak};
  cause.text = fmt::format(
      "The run needs {} of host memory, and the machine has {}. The kernel then kills a process, "
      "with no Python error.",
      format_bytes(host.peak), format_bytes(*host.limit));
  if (ranks > 1) {
    cause.text += fmt::format(
        " Each of the {} ranks holds its own copy of whatever it builds or loads on the host: about "
        "{} a rank.",
        ranks, format_bytes((host.peak - host.workers) / ranks));
  }
  if (host.workers > host.peak / 10) cause.text += fmt::format(" Loader workers take {}.", format_bytes(host.workers));
  if (host.pinned > host.peak / 10) cause.text += fmt::format(" Pinned memory takes {}.", format_bytes(host.pinned));
  cause.helps = {
      "Building or loading the model straight on the card, letting ranks load in turn, or fewer loader workers."};
  cause.does_not_help = {"A larger GPU."};
  return cause;
}

}  // namespace oomless::analysis::causes

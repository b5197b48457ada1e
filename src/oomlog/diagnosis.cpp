#include "oomlog/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "oomlog/context.h"

namespace oomless::oomlog {
namespace {

using analysis::Cause;
using trace::Phase;

// A process's CUDA context and libraries, without and with NCCL's buffers.
constexpr Bytes kLargestContext = 1200 * kMiB, kLargestOverhead = 3 * kGiB, kSmallestContext = 100 * kMiB;

std::optional<Cause> huge_request(const Error& error) {
  const auto &requested = error.figures.requested, &total = error.figures.total;
  constexpr Bytes kLargerThanMostCards = 80 * kGiB;
  if (!requested || *requested < (total ? *total / 2 : kLargerThanMostCards)) return std::nullopt;
  const std::string share = !total                ? "more than most cards have"
                            : *requested > *total ? "more than the whole card: it could not fit even alone"
                                                  : "over half of the card";
  Cause cause{.id = "single_huge_request", .bytes = *requested};
  cause.text = fmt::format("One tensor asks for {}, {}.", format_bytes(*requested), share);
  if (traceback_has(error, {"einsum", "softmax", "attention", "attn", "baddbmm"})) {
    cause.text +=
        " The traceback points at attention, whose scores grow with the square of the number of positions, "
        "and so with the fourth power of an image's side.";
    cause.helps = {"Attention that never builds the scores (scaled_dot_product_attention), or computing it by rows."};
  } else {
    cause.helps = {"Computing that tensor in slices. Check its shape too: an unintended broadcast looks like this."};
  }
  cause.does_not_help = {"empty_cache(), checkpointing or allocator settings: none makes one tensor smaller."};
  return cause;
}

// The processes in the message's list other than the one that failed.
std::vector<Bytes> other_processes(const Figures& figures) {
  std::vector<Bytes> others = figures.processes;
  if (figures.own) return others;
  // In a container PyTorch does not know its own id: it is the smallest that holds what PyTorch has reserved.
  std::sort(others.begin(), others.end());
  const auto own = std::lower_bound(others.begin(), others.end(), figures.reserved.value_or(0));
  if (own != others.end() && figures.reserved) others.erase(own);
  return figures.reserved ? others : std::vector<Bytes>{};
}

std::optional<Cause> stray_contexts(const Error& error) {
  const bool on_card_0 = error.devices == std::set<int>{0};
  const std::vector<Bytes> others = other_processes(error.figures);
  std::vector<Bytes> small = others;
  std::erase_if(small, [](Bytes held) { return held < kSmallestContext || held > kLargestContext; });
  const Bytes held = std::accumulate(small.begin(), small.end(), Bytes{0});
  // Rank 8 of two nodes, or a rank that sees only its own card, is rightly on GPU 0; then it has no company there.
  const bool wrong_card = on_card_0 && !error.ranks.empty() && *error.ranks.rbegin() % 8 != 0 && !others.empty();
  if (!wrong_card && !(on_card_0 && small.size() >= 3)) return std::nullopt;
  Cause cause{.id = "stray_context",
              .bytes = wrong_card ? std::accumulate(others.begin(), others.end(), Bytes{0}) : held};
  cause.text = wrong_card ? fmt::format(
                                "Rank {} failed on GPU 0, which it shares with other processes. It seems to use "
                                "rank 0's card instead of its own.",
                                *error.ranks.rbegin())
                          : fmt::format(
                                "{} small processes hold {} on GPU 0. That is the size of their CUDA contexts: "
                                "other ranks or loader workers seem to have touched this card.",
                                small.size(), format_bytes(held));
  cause.helps = {
      "torch.cuda.set_device(local_rank) before any other CUDA call, and torch.load(..., map_location='cpu')."};
  return cause;
}

std::optional<Cause> other_process(const Error& error) {
  const Figures& figures = error.figures;
  if (!figures.total || !figures.free || !figures.reserved) return std::nullopt;
  const std::vector<Bytes> others = other_processes(figures);
  const Bytes listed = std::accumulate(others.begin(), others.end(), Bytes{0});
  const Bytes unexplained = *figures.total - *figures.free - figures.own.value_or(*figures.reserved);
  const Bytes usual =
      figures.own ? kSmallestContext : std::min(kLargestOverhead, std::max(kLargestContext, *figures.total / 8));
  const bool proven = figures.own || !others.empty();
  const Bytes held = figures.own || others.empty() ? unexplained : listed;
  if (held < *figures.total / 20 || (others.empty() && held < usual)) return std::nullopt;

  Cause cause{.id = "other_process", .bytes = held};
  cause.text = proven ? fmt::format("Other processes hold {} of this card.", format_bytes(held))
                      : fmt::format(
                            "{} of the card is neither free nor PyTorch's. A CUDA context explains about "
                            "1 GiB; the rest is another process, or another library in this one.",
                            format_bytes(held));
  if (figures.requested) {
    cause.text += *figures.requested <= *figures.free + held ? " Without that, this request would have fitted."
                                                             : " The request would not have fitted without it either.";
  }
  cause.helps = {
      "Find the holder with nvidia-smi (an old run, a notebook, a desktop) and end it, or use another card."};
  return cause;
}

std::optional<Cause> limit(const Error& error) {
  const Figures& figures = error.figures;
  const std::vector<std::string> helps{
      "Raising or removing torch.cuda.set_per_process_memory_fraction(), or per_process_memory_fraction in "
      "PYTORCH_CUDA_ALLOC_CONF."};
  if (error.wording == Wording::over_fraction) {
    const std::string request = figures.requested ? "A request of " + format_bytes(*figures.requested) : "The request";
    return Cause{
        .id = "memory_fraction",
        .bytes = figures.requested.value_or(0),
        .text = request +
                " was refused by the memory fraction that the process has set for itself. The card may have room.",
        .helps = helps};
  }
  const std::optional<Bytes> held = figures.reserved ? figures.reserved : figures.allocated;
  if (!figures.allowed || !figures.total || !held || !figures.requested) return std::nullopt;
  if (*figures.allowed >= *figures.total * 0.98 || *held + *figures.requested < *figures.allowed * 0.98)
    return std::nullopt;
  return Cause{.id = "memory_fraction",
               .bytes = *figures.total - *figures.allowed,
               .text = fmt::format("The process is limited to {} of the card's {}, and it reached that limit.",
                                   format_bytes(*figures.allowed), format_bytes(*figures.total)),
               .helps = helps};
}

Bytes unallocated(const Figures& figures) {
  return figures.reserved && figures.allocated ? *figures.reserved - *figures.allocated : 0;
}

// What the request would still lack if the allocator wasted nothing.
Bytes shortfall(const Figures& figures) {
  Bytes room = figures.free.value_or(figures.total.value_or(0) - figures.reserved.value_or(0));
  if (figures.allowed) room = std::min(room, *figures.allowed - figures.reserved.value_or(0));
  return figures.requested.value_or(0) - std::max<Bytes>(room, 0) - unallocated(figures);
}

std::optional<Cause> graph_pools(const Error& error) {
  const Figures& figures = error.figures;
  if (!figures.pools || *figures.pools < figures.total.value_or(0) / 12) return std::nullopt;
  return Cause{
      .id = "cuda_graphs",
      .bytes = *figures.pools,
      .text = fmt::format(
          "CUDA graphs' private pools hold {}. A pool keeps what its graph ever needs, and no other tensor can use it. "
          "The message counts the idle part as reserved but unallocated; it is not fragmentation.",
          format_bytes(*figures.pools)),
      .helps = {"Capturing fewer graphs or shapes, sharing one pool among them, or torch.compile without "
                "mode='reduce-overhead' or 'max-autotune'."},
      .does_not_help = {"expandable_segments or empty_cache(): neither frees a live graph's pool."}};
}

std::optional<Cause> fragmentation(const Error& error) {
  const Figures& figures = error.figures;
  if (graph_pools(error) && unallocated(figures) - *figures.pools < figures.total.value_or(0) / 12) return std::nullopt;
  if (!figures.requested || !figures.total || shortfall(figures) > 0 || unallocated(figures) < *figures.total / 12) {
    return std::nullopt;
  }
  return Cause{.id = "fragmentation",
               .bytes = unallocated(figures),
               .text = fmt::format("{} is reserved but unused, in pieces too small for the request. Here the "
                                   "message's advice on fragmentation does apply, though the run may need still more "
                                   "further on.",
                                   format_bytes(unallocated(figures))),
               .helps = {"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (PyTorch 2.1 or later, on Linux)."},
               .does_not_help = {"empty_cache(): PyTorch already did that before it gave up."}};
}

std::string against_fragmentation(const Figures& figures) {
  if (!figures.requested || !figures.total || !figures.reserved || !figures.allocated) return "";
  const std::string unused = format_bytes(unallocated(figures));
  if (const Bytes lacking = shortfall(figures); lacking > 0) {
    return fmt::format(
        "Fragmentation is not the cause, whatever the message advises: with all {} of reserved but "
        "unused memory, the request would still be {} short.",
        unused, format_bytes(lacking));
  }
  return fmt::format(
      "Fragmentation is not the main cause, whatever the message advises: only {} is reserved but "
      "unused. An allocator setting might get past this request, but gains no more than that.",
      unused);
}

std::string on_fullness(const Figures& figures) {
  if (!figures.allocated || !figures.total) return "";
  const Bytes need = *figures.allocated + figures.requested.value_or(0);
  if (*figures.allocated > *figures.total) {
    return fmt::format(
        "Live tensors take {}, more than the card has. The driver, on Windows or WSL, had already "
        "spilled into host memory, which is slow.",
        format_bytes(*figures.allocated));
  }
  if (figures.requested && figures.free > *figures.requested + 32 * kMiB && !figures.allowed) {
    return fmt::format(
        "The driver refused {} although it reports {} free. Another process released memory just "
        "then, or the driver limits one allocation, or (on Windows and WSL) the host's memory or "
        "page file ran out.",
        format_bytes(*figures.requested), format_bytes(*figures.free));
  }
  if (*figures.allocated < *figures.total / 2) {
    return fmt::format("This run's live tensors take only {} of the card.", format_bytes(*figures.allocated));
  }
  return fmt::format(
      "This run's own tensors fill {:.0f}% of the card. With the request they take {}, and the CUDA context comes on "
      "top.",
      100.0 * *figures.allocated / std::max<Bytes>(*figures.total, 1), format_bytes(need));
}

std::vector<Cause> gpu_causes(const Error& error) {
  std::vector<Cause> causes;
  for (const auto rule :
       {huge_request, limit, stray_contexts(error) ? stray_contexts : other_process, graph_pools, fragmentation}) {
    if (std::optional<Cause> cause = rule(error)) causes.push_back(std::move(*cause));
  }
  // Where it failed means little if something else took the room.
  const auto is_large = [&](const Cause& cause) { return cause.bytes > error.figures.allocated.value_or(0) / 4; };
  std::optional<Cause> where = from_context(error);
  if (where && (came_late(error) || std::ranges::none_of(causes, is_large))) causes.push_back(std::move(*where));
  std::ranges::stable_sort(causes, std::greater(), &Cause::bytes);
  return causes;
}

Cause host_cause(const Error& error) {
  Cause cause{.id = "host_ram", .bytes = error.figures.requested.value_or(0)};
  cause.text = facts_of(error.wording).meaning;
  if (error.wording == Wording::shared_memory) {
    cause.helps = {"docker run --shm-size=8g or --ipc=host; fewer workers or a lower prefetch_factor."};
  } else if (cause.bytes >= 16 * kGiB) {
    cause.helps = {"Computing that one tensor in slices. Check its shape: an unintended broadcast looks like this."};
  } else {
    cause.helps = {
        "More RAM or a higher limit for the job; fewer loader workers; loading weights straight to the card."};
  }
  cause.does_not_help = {"A larger GPU, or any CUDA allocator setting."};
  return cause;
}

std::string next_command(const Error& error) {
  std::string command = "oomless check";
  if (error.figures.total)
    command += fmt::format(" --memory {:.2f}GiB", static_cast<double>(*error.figures.total) / kGiB);
  const int cards = std::max(error.ranks.empty() ? 0 : *error.ranks.rbegin(), 0) + 1;
  if (cards > 1) command += fmt::format(" --gpus {}", std::min(cards, 8));
  if (facts_of(error.wording).memory == Memory::host) command += " --host-memory SIZE";
  if (error.phase == Phase::load) command += " --resume";
  if (error.phase == Phase::validation) command += " --until validation";
  if (error.phase == Phase::save) command += " --until save";
  return command + " -- YOUR COMMAND";
}

}  // namespace

Diagnosis diagnose(const Error& error) {
  Diagnosis diagnosis{.next_command = next_command(error)};
  std::vector<Cause>& causes = diagnosis.causes;
  const WordingFacts& facts = facts_of(error.wording);
  if (facts.memory == Memory::host) {
    causes.push_back(host_cause(error));
    diagnosis.unknown = "The text cannot tell what held the host's memory, or how much the run needs.";
  } else {
    if (error.wording != Wording::address_space) causes = gpu_causes(error);
    diagnosis.remarks = {on_fullness(error.figures), std::string(facts.meaning),
                         fragmentation(error) || graph_pools(error) ? "" : against_fragmentation(error.figures)};
    // The earlier batches passed beside the other process, unless it has only just started.
    if (came_late(error) && causes.size() > 1 && causes.back().id == "other_process") {
      diagnosis.remarks.push_back(causes.back().text + " The earlier batches probably passed beside that.");
      causes.pop_back();
    }
    if (error.progress && error.progress->done == 0 && error.progress->epoch < 2 && error.progress->total > 0 &&
        !error.progress->in_validation)
      diagnosis.remarks.emplace_back("It failed in the first batch, so nothing had time to grow.");
    std::erase(diagnosis.remarks, "");
    if (causes.empty() && diagnosis.remarks.empty()) {
      diagnosis.remarks = {
          "The message has too few figures to prove a cause. If it was cut, paste all of it, with "
          "its traceback."};
    }
    diagnosis.unknown =
        "The message cannot tell how much the whole run needs, as it stopped at the first refusal, nor how much is "
        "weights, optimizer state or activations. So it cannot tell whether a smaller batch would fit.";
  }
  for (Cause& cause : causes) cause.place = error.place();
  return diagnosis;
}

}  // namespace oomless::oomlog

#include "oomlog/context.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"
#include "base/text.h"

namespace oomless::oomlog {
namespace {

using analysis::Cause;
using trace::Phase;

// More batches than anyone accumulates before the first optimizer step.
constexpr int kManyBatches = 130, kSomeBatches = 5;

std::optional<Cause> from_traceback(const Error& error) {
  if (!error.phase) return std::nullopt;
  const std::string batch = "A smaller batch or resolution, or checkpointing: the activations are gone by then.";
  const Bytes held = error.figures.allocated.value_or(0);
  if (traceback_has(error, {"_ddp_init_helper", "_rebuild_buckets", "dist.Reducer"})) {
    return Cause{"ddp_overhead",
                 held,
                 {},
                 "It failed while DistributedDataParallel made its buckets, a second copy of all gradients. That is "
                 "why one card can work where several do not.",
                 {"gradient_as_bucket_view=True, or sharding (FSDP, ZeRO)."},
                 {"More cards: each holds the same."}};
  }
  switch (*error.phase) {
    case Phase::optimizer:
      if (traceback_has(error, {"_foreach_", "_multi_tensor_", "_single_tensor_", "denom"})) {
        return Cause{"optimizer_temporaries",
                     held,
                     {},
                     "It failed in the optimizer's arithmetic, on top of weights, gradients and optimizer state. The "
                     "default path makes temporary copies as large as all weights.",
                     {"fused=True or foreach=False in the optimizer; keeping its state on the host."},
                     {batch}};
      }
      return Cause{"optimizer_first_step",
                   held,
                   {},
                   "It failed in the optimizer, not in the model. The first step creates the optimizer's state: for "
                   "Adam, twice the size of the trained weights. With accumulation, several batches pass before that.",
                   {"Optimizer state on the host, sharded or in 8 bits; training fewer weights."},
                   {batch}};
    case Phase::load:
      return Cause{"resume",
                   held,
                   {},
                   "It failed while loading a checkpoint. torch.load puts each tensor on the card that it was saved "
                   "from, beside the model's own copy.",
                   {"torch.load(..., map_location='cpu'), and deleting the result once it is applied."},
                   {"A smaller batch."}};
    case Phase::setup:
      return Cause{"static_state",
                   held,
                   {},
                   "It failed while the model was built or moved to the card, before any batch.",
                   {"Weights in half precision or quantised; keeping idle models on the host."},
                   {"A smaller batch or resolution, or checkpointing."}};
    case Phase::validation:
    case Phase::save:
      return Cause{"validation_or_save",
                   held,
                   {},
                   fmt::format("It failed in {}, not in a training step.",
                               *error.phase == Phase::save ? "saving" : "validation"),
                   {*error.phase == Phase::save ? "Moving the state to the host before gathering or copying it."
                                                : "torch.no_grad() around it, a smaller validation batch, and moving "
                                                  "collected outputs to the host."},
                   {"A smaller training batch."}};
    default:
      return std::nullopt;
  }
}

std::string how_far(const Progress& progress) {
  std::string batches = format_plural(progress.done, progress.in_validation ? "validation batch" : "batch",
                                      progress.in_validation ? "validation batches" : "batches");
  if (progress.epoch < 2) return batches;
  return progress.done ? fmt::format("Earlier epochs and {} of epoch {}", batches, progress.epoch) : "Earlier epochs";
}

std::optional<Cause> from_progress(const Error& error) {
  if (!error.progress) return std::nullopt;
  const Progress& progress = *error.progress;
  const Bytes held = error.figures.allocated.value_or(0);
  const Phase phase = error.phase.value_or(Phase::forward);
  const bool in_a_pass = phase == Phase::forward || phase == Phase::backward;
  if (in_a_pass && progress.done == 1 && progress.epoch < 2 && !progress.in_validation) {
    return Cause{.id = "optimizer_first_step",
                 .bytes = held,
                 .text =
                     "One batch passed and the second failed. It is the first to run beside the optimizer's state, "
                     "which the first step creates, and beside whatever the first batch left in variables.",
                 .helps = {"Optimizer state on the host, sharded or in 8 bits; deleting the last batch's outputs."}};
  }
  const bool grew_in_validation =
      phase == Phase::validation && progress.is_validating() && progress.done >= kSomeBatches;
  if (!came_late(error) || !(in_a_pass || phase == Phase::optimizer || grew_in_validation)) return std::nullopt;
  const bool at_the_end = progress.total > 0 && progress.done >= progress.total - 1;
  return Cause{
      .id = at_the_end && !grew_in_validation ? "validation_or_save" : "steady_growth",
      .bytes = held,
      .text = fmt::format(
          "{} passed before the failure, so the model and a usual batch fit. {}", how_far(progress),
          grew_in_validation ? "Validation probably collects its results on the card, or met a larger batch."
          : at_the_end
              ? "The loop had reached its end, so what follows it, such as validation or saving, probably needs more."
              : "Either memory grows from batch to batch, or something ran that does so only now and "
                "then: validation, sampling, saving or a larger batch."),
      .helps = {"Finding what is collected without .item(), .detach() or .cpu(), and what runs at this step. A check "
                "names both."}};
}

}  // namespace

bool traceback_has(const Error& error, std::initializer_list<std::string_view> parts) {
  return std::any_of(error.traceback.begin(), error.traceback.end(), [&](const Frame& frame) {
    return contains_any(frame.function, parts) || contains_any(frame.source, parts);
  });
}

bool came_late(const Error& error) {
  if (!error.progress || error.phase == Phase::setup) return false;
  return error.progress->epoch >= 2 ||
         error.progress->done >= (error.phase == Phase::optimizer ? kManyBatches : kSomeBatches);
}

std::optional<Cause> from_context(const Error& error) {
  std::optional<Cause> where = from_progress(error);
  if (!where && (where = from_traceback(error)) && came_late(error))
    where->text += fmt::format(" {} passed before it.", how_far(*error.progress));
  return where;
}

}  // namespace oomless::oomlog

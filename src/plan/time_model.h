// Estimates how long the recorded work would take on a card: each operator is bound by arithmetic, by memory
// traffic or by its launch.
#pragma once

#include "trace/trace.h"

namespace oomless::plan {

// What the host needs to issue one operator from Python.
constexpr double kLaunchSeconds = 10e-6;

struct Work {
  double flops = 0;  // of matrix products, convolutions and attention, as PyTorch's FlopCounterMode counts them
  double seconds = 0;
};

Work work_of(const trace::Process& process, const trace::Op& op, const Card& card);
// One way between pinned host memory and the card.
double transfer_seconds(Bytes bytes, const Card& card);

}  // namespace oomless::plan

// How much host memory a plan may add to a process.
#pragma once

#include <algorithm>

#include "trace/trace.h"

namespace oomless::plan {

struct HostRoom {
  Bytes in_steps = 0;
  Bytes in_saves = 0;  // for which the runtime gives back what only passes use

  [[nodiscard]] HostRoom within(const HostRoom& other) const {
    return {std::min(in_steps, other.in_steps), std::min(in_saves, other.in_saves)};
  }
  [[nodiscard]] HostRoom less(Bytes margin) const {
    return {std::max<Bytes>(in_steps - margin, 0), std::max<Bytes>(in_saves - margin, 0)};
  }
};

// `above_peak` is what the limit leaves at the process's own peak, and may be negative.
HostRoom host_room_of(const trace::Process& process, Bytes above_peak);

}  // namespace oomless::plan

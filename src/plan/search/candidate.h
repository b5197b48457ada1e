// A fix that the search may choose, with what it would do to the recorded run. The search combines the effects of
// several candidates itself, so each describes only its own, in terms of the unplanned trace.
#pragma once

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "timeline/operator_time.h"
#include "trace/trace.h"

namespace oomless::plan {

using timeline::kLaunchSeconds;
using timeline::transfer_seconds;
using timeline::Work;
using timeline::work_of;
using trace::Id;
using trace::kNone;

// Even a copy that runs behind computation takes some of the memory's bandwidth.
constexpr double kHiddenTransferCost = 0.05;

// What transfers add to the time of the computation that they overlap with.
inline double stall_seconds(double moving, double computing) {
  return std::max(kHiddenTransferCost * moving, moving - computing);
}

// Consecutive forward operators, [first_op, end_op).
struct Span {
  Id first_op = 0, end_op = 0;
};

// What the span saves for backward is dropped at the end of each call, and is made again when backward first
// needs any of it. The search adds the time and the operations of that.
struct Recomputation {
  Span span;
  std::vector<Id> inputs;     // blocks that are kept instead
  std::vector<Id> call_ends;  // operators inside the span at which one call ends and the next begins
  std::vector<Id> weights;    // that backward would not read otherwise, as under autocast
  std::vector<Id> parked;     // inputs that the fix keeps by its own means
};

// What the span saves for backward waits on the host.
struct Offload {
  Span span;
  Bytes smallest = 0;  // that is moved
  Bytes window = 0;    // that may be under way
};

// The block is this large for all its life; 0 if it never exists. Of several sizes the smallest holds.
struct Resize {
  Id block = kNone;
  Bytes bytes = 0;
};

// The block is off the card between two events. `until` is kNone if it never returns.
struct Absence {
  Id block = kNone;
  Id from = 0, until = kNone;
};

// New memory on the card between two events, both included.
struct Extra {
  Bytes bytes = 0;
  Id from = 0, until = 0;
};

// New memory that several effects share, such as what is prefetched: shares with the same ends and `cap` add up to
// at most `cap`.
struct Share {
  Extra extra;
  Bytes cap = 0;
};

// Of something that backward needs at that event. The search prices what does not hide behind computing.
struct Upload {
  Id event = 0;
  double seconds = 0;
};

// Each list covers every call of the target, in every step of the trace.
struct Effect {
  std::vector<Recomputation> recomputed;
  std::vector<Offload> offloaded;
  std::vector<Resize> resized;
  std::vector<Absence> absent;
  std::vector<Extra> extra;
  std::vector<Share> shares;
  std::vector<Upload> uploads;
  bool ends_autocast_cache = false;
  double seconds = 0;         // added to the whole trace, apart from `recomputed` and `offloaded`
  Bytes host_bytes = 0;       // per process, apart from `offloaded`
  Bytes idle_host_bytes = 0;  // those of them that are given back for a save
  Bytes disk_bytes = 0;
};

struct Candidate {
  Fix fix;  // the search fills in `saves`
  Effect effect;
  // Options that are set if any process wants them. In `fix` they would make it another fix for each process.
  std::vector<std::string> wanted_flags;
  // Candidates with one non-empty key are alternatives, such as 4 or 16 slices of one module. At most one is chosen.
  std::string alternatives;
  std::vector<std::string> claims;  // further such keys
  std::vector<Fix> companions;      // go into the plan with it, and are part of its effect
  // Candidates that offload what a script loads. Where one is chosen that needs them, all of them come with it.
  bool offloads_loads = false, needs_loads_offloaded = false;
};

// One process on one card.
struct Subject {
  const trace::Process& process;
  int device = 0;  // as in the process's events
  const Card& card;
  int ranks = 1;
  Bytes budget = 0;  // roughly what may be allocated at once
  std::string disk;  // a folder that a plan may use

  // A power of two, for the size of what a fix moves or computes at once.
  [[nodiscard]] Bytes share_of_budget(int parts) const {
    return static_cast<Bytes>(std::bit_floor(static_cast<std::uint64_t>(std::max(budget / parts, kMiB))));
  }
};

}  // namespace oomless::plan

// A command on the virtual GPU, from options to trace.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/card.h"
#include "launch/child.h"
#include "trace/trace.h"

namespace oomless::launch {

struct VirtualRun {
  std::vector<std::string> command;
  Card card;  // with the capacity to check against
  int card_count = 1;
  std::optional<Bytes> host_memory;
  int steps = 0;      // 0: the stopping rule decides
  std::string until;  // "", "validation" or "save"
  bool resume = false, raise_oom = false;
  bool all_ranks = false;    // never let one process stand for several
  bool compute_all = false;  // real arithmetic at every size, on the CPU
  bool sandbox = true, show_output = false;
  std::optional<std::filesystem::path> plan, trace_file;
  std::optional<std::filesystem::path> events_file;  // gets what the plan's fixes report, however the run ends
  Environment extra_environment;
  std::string progress_label = "Checking";
  bool quick = false;           // stop once the steps are alike
  int work = 0;                 // the bound on the whole run; 0: the stopping rule's own
  bool fast_forward = true;     // pass over steps that repeat
  bool refreshes = true;        // but record one in full now and then, to see that they do
  bool ends_when_full = false;  // a costly run that is out of memory stops after its first steps
  // A costly run waits after its first steps, and stops if this says no to its trace so far.
  std::function<bool(const trace::Trace&)> is_worth_following;
  // What an earlier run has shown: steps and model calls that are not to be passed over, and if not 0 the step after
  // which nothing new comes.
  std::set<std::int64_t> full_steps, full_passes;
  int last_step = 0;
  int nodes = 0;                                    // 0: as many as the launcher is told of
  std::optional<std::filesystem::path> access_log;  // the paths that the run touches are added; see access_log.h
};

struct Recording {
  trace::Trace trace;
  Ending ending;  // of the last attempt
  std::vector<std::string> remarks;
};

// A signal ended the command. The trace holds what had been recorded by then.
struct InterruptedRun : Interrupted {
  std::shared_ptr<trace::Trace> trace;
};

// Throws UserError when the run cannot be judged: no such command, PyTorch unsupported or without CUDA, a call that
// is not modelled. A script's own failure is in `ending`.
Recording record(const VirtualRun& run);
Recording record(const VirtualRun& run, Sandbox& sandbox);

}  // namespace oomless::launch

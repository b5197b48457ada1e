// A command on the virtual GPU, from options to trace.
#pragma once

#include <filesystem>
#include <optional>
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
  Environment extra_environment;
  std::string progress_label = "Checking";
};

struct Recording {
  trace::Trace trace;
  Ending ending;  // of the last attempt
  std::vector<std::string> remarks;
};

// Throws UserError when the run cannot be judged: no such command, PyTorch unsupported or without CUDA, a call that
// is not modelled. A script's own failure is in `ending`.
Recording record(const VirtualRun& run);
Recording record(const VirtualRun& run, Sandbox& sandbox);

}  // namespace oomless::launch

#pragma once

#include "analysis/result.h"
#include "launch/virtual_run.h"

namespace oomless::cli {

struct CheckedRun {
  trace::Trace trace;
  analysis::Result result;
  std::string late_error;  // the end of the output, if the script failed after the allocator had refused a request
};

// Ends the command with status 3. The message holds the script's traceback.
class ScriptFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Records and analyses. Throws UserError if the run never used the GPU, ScriptFailure if it failed by itself.
CheckedRun check_run(const launch::VirtualRun& run, const std::vector<std::string>& remarks = {});

}  // namespace oomless::cli

#pragma once

#include "cli/options.h"

namespace oomless::cli {

struct CheckOptions {
  RunOptions run;
  OutputOptions output;
  std::string plan, trace;
  bool compute_all = false;
};

// Checks, reports, and returns the exit status.
int check(const CheckOptions& options);

}  // namespace oomless::cli

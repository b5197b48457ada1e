// What an error's figures and traceback prove, and what they leave open.
#pragma once

#include <string>
#include <vector>

#include "analysis/result.h"
#include "oomlog/log.h"

namespace oomless::oomlog {

struct Diagnosis {
  std::vector<analysis::Cause> causes;  // largest first
  std::vector<std::string> remarks;     // what else the figures prove or rule out
  std::string unknown;                  // what only a run can tell
  std::string next_command;
};

Diagnosis diagnose(const Error& error);

}  // namespace oomless::oomlog

#pragma once

#include <stdexcept>

namespace oomless {

enum ExitStatus : int {
  kYes = 0,          // fits, plan found, equal, explained
  kNo = 1,           // does not fit, no plan, differs, no out-of-memory error in the input
  kCannot = 2,       // wrong usage, unreadable input, something unsupported
  kScriptFailed = 3  // the script failed for its own reason
};

// Ends the command with status 2. The message names the cause and what to do.
class UserError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace oomless

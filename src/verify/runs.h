#pragma once

#include "launch/scratch.h"
#include "verify/verify.h"

namespace oomless::verify {

// Runs each command in a sandbox of its own, so that none finds the checkpoints of another.
class Runs {
 public:
  // Makes a quick run without arithmetic. Throws UserError if one with arithmetic would not fit on this machine.
  explicit Runs(const Request& request);

  // After each step, every run but the first takes on the first one's state. Only the first and the latest run's
  // numbers stay readable.
  Captures unchanged();
  Captures changed();

 private:
  Captures capture(launch::VirtualRun run, std::string_view description);

  const Request& request_;
  Bytes room_;
  launch::Scratch kept_;
  int count_ = 0;
};

}  // namespace oomless::verify

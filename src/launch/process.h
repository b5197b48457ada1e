// Runs a command under a keeper process, which ends everything that the command started, daemons included.
#pragma once

#include <functional>
#include <vector>

#include "launch/child.h"

namespace oomless::launch {

struct Confinement {
  std::vector<int> kept_descriptors;  // stay open in the keeper; the command does not inherit them
  std::function<void()> enter;        // runs in the command's process before it starts, and may throw UserError
};

// As exec takes them: ended by a null pointer.
std::vector<char*> pointers_to(std::vector<std::string>& strings);

Ending run_process(const Command& command, const Confinement& confinement);

// Runs `attempt` in a process of its own. Returns the message of what it threw, or "".
std::string try_in_child(const std::function<void()>& attempt);

}  // namespace oomless::launch

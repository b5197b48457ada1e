#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <unordered_map>

#include "trace/snapshot/pickle.h"
#include "trace/trace.h"

namespace oomless::trace {

// What a snapshot's list of Python and C++ frames says about an allocation.
struct Stack {
  Id frame = kNone;
  std::optional<Phase> phase;
  std::optional<Role> role;
  bool empty = true;
};

// Reads each different stack once, and adds its frames to the process.
class StackReader {
 public:
  StackReader(const Pickle& pickle, Process& process);

  const Stack& read(Pickle::Value frames);

 private:
  Stack interpret(std::span<const Pickle::Value> frames);
  Id add_frame(Pickle::Value file, Pickle::Value function, int line, Id caller);
  unsigned marks_of(Pickle::Value text);

  const Pickle& pickle_;
  Process& process_;
  Pickle::Value filename_, name_, line_;
  std::unordered_map<const Pickle::Value*, Stack> stacks_;
  std::map<std::tuple<std::uint32_t, std::uint32_t, int, Id>, Id> frames_;
  std::vector<std::uint8_t> marks_;  // by text
};

}  // namespace oomless::trace

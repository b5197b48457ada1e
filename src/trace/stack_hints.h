// What a Python stack says about a run that oomless did not observe: one in a traceback or in a snapshot.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "trace/vocabulary.h"

namespace oomless::trace {

struct FrameText {
  std::string_view file, function, source;
};

bool is_torch_file(std::string_view file);
// Installed with pip or conda, or part of Python.
bool is_library_file(std::string_view file);
// `stack` starts with the outermost frame.
std::optional<Phase> phase_of_stack(const std::vector<FrameText>& stack);

}  // namespace oomless::trace

// Traces and snapshots that a command is given as files.
#pragma once

#include <string>
#include <vector>

#include "base/input.h"
#include "cli/checked_run.h"

namespace oomless::cli {

bool is_recording(Input& input);
// Reads and analyses. Throws UserError for anything but a recording that used a GPU.
CheckedRun read_recording(Input& input);
// Throws UserError if one of `outputs` would replace `input`.
void require_distinct(const std::string& input, const std::vector<std::string>& outputs);

}  // namespace oomless::cli

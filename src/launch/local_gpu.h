#pragma once

#include <string>
#include <vector>

namespace oomless::launch {

// The names of this machine's NVIDIA cards, from the driver's files in /proc. No card is opened.
std::vector<std::string> local_gpu_names();

}  // namespace oomless::launch

#include "launch/local_gpu.h"

#include <filesystem>
#include <fstream>

namespace oomless::launch {

std::vector<std::string> local_gpu_names() {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& card : std::filesystem::directory_iterator("/proc/driver/nvidia/gpus", absent)) {
    std::ifstream information(card.path() / "information");
    std::string key, name;
    if (information >> key >> std::ws && key == "Model:" && std::getline(information, name)) names.push_back(name);
  }
  return names;
}

}  // namespace oomless::launch

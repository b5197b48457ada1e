// A new root in which every real folder is the lower layer of an overlay.
#pragma once

#include <filesystem>
#include <vector>

namespace oomless::launch {

struct OverlayPlan {
  std::filesystem::path folder;  // keeps the layers from run to run
  bool privileged = false;       // outside any user namespace, where overlayfs has all its features
  // Where the command is likely to write. An ordinary user's overlay cannot copy up another owner's folder, so
  // those on the way there are made beforehand.
  std::vector<std::filesystem::path> likely_targets;
  std::vector<std::filesystem::path> devices;  // that the command may use
};

// Call in a new mount namespace. Throws UserError.
void enter_overlays(const OverlayPlan& plan);

// False where a script would meet the limits of overlayfs: automounts, and for an ordinary user a working folder
// that has other owners or mounts in it.
bool overlays_suit(bool privileged);

}  // namespace oomless::launch

// A copy-on-write view of the file system, kept in two trees of the sandbox's folder (see layout.h).
// Functions that return bool set errno when they fail.
#pragma once

#include <vector>

#include "launch/preload/tree.h"

namespace oomless::preload {

// A path as the script sees it, and what lies behind it.
struct Place {
  Path name;            // absolute, without links or dots
  mode_t upper = 0;     // of the run's own version; 0 if there is none
  mode_t lower = 0;     // of the real one; 0 if there is none, or the run removed it
  bool direct = false;  // the layer does not cover it: /proc, /sys, /dev, the sandbox's folder

  [[nodiscard]] mode_t mode() const { return upper ? upper : lower; }
  [[nodiscard]] bool is_merged() const { return S_ISDIR(upper) && S_ISDIR(lower); }
  // A merged folder is read through the real one, so that it keeps its inode when the run first writes to it.
  [[nodiscard]] Path for_reading() const { return upper && !is_merged() ? for_writing() : name; }
  [[nodiscard]] Path for_writing() const;
};

enum class Links { kFollow, kKeep };
inline Links links_of(int at_flags) { return at_flags & AT_SYMLINK_NOFOLLOW ? Links::kKeep : Links::kFollow; }

// Succeeds also if only the last component is missing.
bool locate(int folder, const char* path, Links links, Place& place);
bool locate_existing(int folder, const char* path, Links links, Place& place);
// The name under which the script knows an open file, or its working folder for AT_FDCWD.
bool name_of(int descriptor, Path& name);
void strip_layer(Path& path);

// After this, for_writing() can be created.
bool prepare_parent(const Place& place);
// After this, for_writing() exists and may be changed.
bool copy_up(Place& place, bool with_content = true);
bool copy_up_tree(Place& place);
bool hide_lower(const Place& place);
std::vector<Entry> list_merged(const Place& place);
bool is_empty_folder(const Place& place);

// Each calls `action` with the real path, or returns -1.
template <typename Action>
auto reading(int folder, const char* path, Links links, Action action) -> decltype(action(path)) {
  Place place;
  return locate_existing(folder, path, links, place) ? action(place.for_reading().c_str()) : -1;
}

template <typename Action>
int changing(int folder, const char* path, Links links, Action action) {
  Place place;
  return locate_existing(folder, path, links, place) && copy_up(place) ? action(place.for_writing().c_str()) : -1;
}

template <typename Action>
int creating(int folder, const char* path, Action action) {
  Place place;
  if (!locate(folder, path, Links::kKeep, place)) return -1;
  if (place.mode()) return fail(EEXIST);
  return prepare_parent(place) ? action(place.for_writing().c_str()) : -1;
}

int open_in_layer(int folder, const char* path, int flags, mode_t mode);
int remove_in_layer(int folder, const char* path, int flags);

}  // namespace oomless::preload

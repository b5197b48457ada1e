// Real files, by system call alone. Each returns false and sets errno when it fails.
#pragma once

#include <string>
#include <vector>

#include "launch/preload/raw.h"

namespace oomless::preload {

struct Entry {
  std::string name;
  ino_t inode;
  unsigned char type;
};

// With "." and "..".
std::vector<Entry> list_folder(const Path& folder);
inline bool is_dots(const Entry& entry) { return entry.name == "." || entry.name == ".."; }

// Copies a file with its holes, a link, or a folder without its content. `target` must not exist.
bool copy_entry(const Path& source, const Path& target, bool with_content = true);
bool remove_tree(const Path& path);

}  // namespace oomless::preload

#include "launch/preload/redirect/layer.h"

#include <algorithm>
#include <unordered_set>

namespace oomless::preload {
namespace {

constexpr int kMostLinks = 40;

bool refuse(int error) { return fail(error) == 0; }

Path in_tree(const char* tree, const Path& name) { return Path(sandbox_folder(), tree, name); }

bool is_direct(const Path& name) {
  return name.is_within("/proc") || name.is_within("/sys") || name.is_within(sandbox_folder()) ||
         (name.is_within("/dev") && !name.is_within("/dev/shm"));
}

// /proc's links to pipes, sockets and deleted files have no path to follow.
bool leads_nowhere(const Path& link, const Path& target) {
  return link.is_within("/proc") && (target.view().ends_with(" (deleted)") ||
                                     (!target.view().starts_with('/') && target.view().find(':') != std::string::npos));
}

// Steps down from the root, one component at a time. Most paths soon leave the part that the run has touched, and
// then cost one call a component.
class Walk {
 public:
  explicit Walk(Place& place) : place_(place) {
    place.name.cut(0);
    place.upper = place.lower = S_IFDIR;
    place.direct = false;
  }

  bool enter(std::string_view component) {
    const bool touched = place_.upper || place_.direct, lower_parent = S_ISDIR(place_.lower);
    place_.name.append("/").append(component);
    if (place_.name.view().size() >= PATH_MAX) return refuse(ENAMETOOLONG);
    place_.direct = is_direct(place_.name);
    const bool layered = touched && !place_.direct;
    place_.upper = layered ? mode_of(in_tree(layout::kUpper, place_.name)) : 0;
    const bool hidden = !lower_parent || (place_.name.view().starts_with("/dev/nvidia") && !may_use_gpu()) ||
                        (layered && S_ISREG(mode_of(in_tree(layout::kGone, place_.name))));
    place_.lower = hidden ? 0 : mode_of(place_.name);
    return place_.mode() || hidden || errno == ENOENT;
  }

 private:
  Place& place_;
};

enum class Step { kArrived, kFailed, kRestart };

// Rewrites `path` and asks for a restart at each link and "..".
Step walk(Path& path, Links links, Place& place, int& links_followed) {
  strip_layer(path);
  Walk walk(place);
  for (std::string_view rest = path.view(); !rest.empty();) {
    rest.remove_prefix(1);
    const std::string_view component = rest.substr(0, rest.find('/'));
    rest.remove_prefix(component.size());
    if (component.empty() && !place.mode()) continue;  // mkdir("new/")
    if (!S_ISDIR(place.mode())) {
      errno = place.mode() ? ENOTDIR : ENOENT;
      return Step::kFailed;
    }
    if (component.empty() || component == ".") continue;
    if (component == "..") {
      path = Path(place.name.drop_last_component(), rest);
      return Step::kRestart;
    }
    if (!walk.enter(component)) return Step::kFailed;
    if (!S_ISLNK(place.mode()) || (rest.empty() && links == Links::kKeep)) continue;
    Path target;
    if (!target.read_link(place.for_reading().c_str())) return Step::kFailed;
    if (leads_nowhere(place.name, target)) return Step::kArrived;
    if (++links_followed > kMostLinks) {
      errno = ELOOP;
      return Step::kFailed;
    }
    target.append(rest);
    path = target.view().starts_with('/') ? target : Path(place.name.drop_last_component(), "/", target);
    return Step::kRestart;
  }
  return Step::kArrived;
}

// Gives every folder above `name` its counterpart in `tree`.
bool make_parents(const char* tree, const Path& name) {
  if (S_ISDIR(mode_of(in_tree(tree, name).drop_last_component()))) return true;
  for (std::size_t end = 0; (end = name.view().find('/', end + 1)) != std::string::npos;) {
    const Path folder(name.view().substr(0, end)), copy = in_tree(tree, folder);
    if (!mode_of(copy) && !copy_entry(folder, copy) && errno != EEXIST) return false;
  }
  return true;
}

}  // namespace

Path Place::for_writing() const { return direct ? name : in_tree(layout::kUpper, name); }

void strip_layer(Path& path) {
  if (!path.is_within(sandbox_folder())) return;
  const Path upper(sandbox_folder(), layout::kUpper);
  if (path.is_within(upper.view())) path = Path(path.view().substr(upper.view().size()));
}

bool name_of(int descriptor, Path& name) {
  if (descriptor == AT_FDCWD) {
    std::array<char, PATH_MAX> folder;
    if (raw(SYS_getcwd, folder.data(), folder.size()) < 0) return false;
    name = Path(folder.data());
  } else if (!name.read_link(Path("/proc/self/fd/", descriptor).c_str())) {
    return refuse(EBADF);
  }
  strip_layer(name);
  return name.c_str()[0] == '/' || refuse(ENOTDIR);
}

bool locate(int folder, const char* path, Links links, Place& place) {
  if (!path || !*path) return refuse(path ? ENOENT : EFAULT);
  Path whole;
  if (path[0] != '/') {
    if (!name_of(folder, whole)) return false;
    whole.append("/");
  }
  whole.append(path);
  const int error = errno;
  int links_followed = 0;
  Step step = Step::kRestart;
  while (step == Step::kRestart) step = walk(whole, links, place, links_followed);
  if (step == Step::kArrived) errno = error;
  return step == Step::kArrived;
}

bool locate_existing(int folder, const char* path, Links links, Place& place) {
  return locate(folder, path, links, place) && (place.mode() || refuse(ENOENT));
}

bool prepare_parent(const Place& place) {
  if (place.direct) return place.name.is_within(sandbox_folder()) || refuse(EROFS);
  return make_parents(layout::kUpper, place.name);
}

bool copy_up(Place& place, bool with_content) {
  if (place.upper) return true;
  if (!prepare_parent(place)) return false;
  if (place.direct) return true;
  const Path copy = place.for_writing();
  bool copied = false;
  if (S_ISREG(place.lower)) {
    // Staged, so that no other process sees half of it, and the first of two copies wins.
    const Path staged(sandbox_folder(), "/copy-", raw(SYS_gettid));
    copied = copy_entry(place.name, staged, with_content) && raw(SYS_link, staged.c_str(), copy.c_str()) == 0;
    const int error = errno;
    raw(SYS_unlink, staged.c_str());
    errno = error;
  } else {
    copied = copy_entry(place.name, copy);
  }
  if (!copied && errno != EEXIST) return false;
  place.upper = place.lower;
  return true;
}

bool copy_up_tree(Place& place) {
  if (!copy_up(place)) return false;
  if (!place.is_merged()) return true;
  for (const Entry& entry : list_merged(place)) {
    if (is_dots(entry)) continue;
    Place child;
    if (!locate(AT_FDCWD, Path(place.name, "/", entry.name).c_str(), Links::kKeep, child)) return false;
    if (!copy_up_tree(child)) return false;
  }
  return true;
}

bool hide_lower(const Place& place) {
  if (!place.lower || place.direct) return true;
  if (!prepare_parent(place) || !make_parents(layout::kGone, place.name)) return false;
  const Path marker = in_tree(layout::kGone, place.name);
  if (S_ISDIR(mode_of(marker))) remove_tree(marker);
  const int descriptor = raw(SYS_open, marker.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  close_quietly(descriptor);
  return descriptor >= 0;
}

std::vector<Entry> list_merged(const Place& place) {
  if (!place.is_merged()) return list_folder(place.for_reading());
  std::vector<Entry> entries = list_folder(place.for_writing());
  std::unordered_set<std::string> taken;
  for (const Entry& entry : entries) taken.insert(entry.name);
  const Path gone = in_tree(layout::kGone, place.name);
  for (const Entry& marker : list_folder(gone)) {
    if (S_ISREG(mode_of(Path(gone, "/", marker.name)))) taken.insert(marker.name);
  }
  for (Entry& entry : list_folder(place.name)) {
    if (!taken.contains(entry.name)) entries.push_back(std::move(entry));
  }
  return entries;
}

bool is_empty_folder(const Place& place) { return std::ranges::all_of(list_merged(place), is_dots); }

}  // namespace oomless::preload

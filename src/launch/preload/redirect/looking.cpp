// Calls that ask about a path and change nothing.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "launch/preload/redirect/layer.h"

namespace oomless::preload {
namespace {

// Importers notice new files by their folder's time.
bool newer_folder(const Place& place, struct stat& upper) {
  return place.is_merged() && raw(SYS_stat, place.for_writing().c_str(), &upper) == 0;
}

bool names_descriptor(const char* path, int flags) { return (flags & AT_EMPTY_PATH) && (!path || !*path); }

char* hand_over(const Path& path, char* buffer, std::size_t capacity) {
  const std::size_t size = std::strlen(path.c_str()) + 1;
  if (capacity && size > capacity) {
    errno = ERANGE;
    return nullptr;
  }
  if (!buffer) buffer = static_cast<char*>(std::malloc(std::max(size, capacity)));
  return buffer ? static_cast<char*>(std::memcpy(buffer, path.c_str(), size)) : nullptr;
}

}  // namespace

REPLACE(int, fstatat, int folder, const char* path, struct stat* status, int flags) {
  if (names_descriptor(path, flags)) return raw(SYS_newfstatat, folder, path, status, flags);
  Place place;
  if (!locate_existing(folder, path, links_of(flags), place)) return -1;
  if (raw(SYS_newfstatat, AT_FDCWD, place.for_reading().c_str(), status, flags) != 0) return -1;
  if (struct stat upper; newer_folder(place, upper)) {
    status->st_mtim = upper.st_mtim;
    status->st_mode = upper.st_mode;
  }
  return 0;
}
REPLACE(int, stat, const char* path, struct stat* status) { return own_fstatat(AT_FDCWD, path, status, 0); }
REPLACE(int, lstat, const char* path, struct stat* status) {
  return own_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
// No aliases: before glibc 2.33 the header has inline functions of the three names above.
REPLACE(int, fstatat64, int folder, const char* path, struct stat* status, int flags) {
  return own_fstatat(folder, path, status, flags);
}
REPLACE(int, stat64, const char* path, struct stat* status) { return own_stat(path, status); }
REPLACE(int, lstat64, const char* path, struct stat* status) { return own_lstat(path, status); }

// What programs built for glibc before 2.33 call, as all wheels are.
REPLACE(int, __xstat, int, const char* path, struct stat* status) { return own_stat(path, status); }
REPLACE(int, __lxstat, int, const char* path, struct stat* status) { return own_lstat(path, status); }
REPLACE(int, __fxstatat, int, int folder, const char* path, struct stat* status, int flags) {
  return own_fstatat(folder, path, status, flags);
}
ALSO(__xstat64, __xstat);
ALSO(__lxstat64, __lxstat);
ALSO(__fxstatat64, __fxstatat);

REPLACE(int, statx, int folder, const char* path, int flags, unsigned mask, struct statx* status) {
  if (names_descriptor(path, flags)) return raw(SYS_statx, folder, path, flags, mask, status);
  return reading(folder, path, links_of(flags),
                 [&](const char* real) { return raw(SYS_statx, AT_FDCWD, real, flags, mask, status); });
}

REPLACE(int, faccessat, int folder, const char* path, int mode, int flags) {
  return reading(folder, path, links_of(flags),
                 [&](const char* real) { return mode == F_OK ? 0 : raw(SYS_access, real, mode); });
}
REPLACE(int, access, const char* path, int mode) { return own_faccessat(AT_FDCWD, path, mode, 0); }
ALSO(eaccess, access);
ALSO(euidaccess, access);

REPLACE(ssize_t, readlinkat, int folder, const char* path, char* buffer, std::size_t capacity) {
  return reading(folder, path, Links::kKeep, [&](const char* real) -> ssize_t {
    Path target;
    if (!target.read_link(real)) return -1;
    strip_layer(target);
    return static_cast<ssize_t>(std::string_view(target.c_str()).copy(buffer, capacity));
  });
}
REPLACE(ssize_t, readlink, const char* path, char* buffer, std::size_t capacity) {
  return own_readlinkat(AT_FDCWD, path, buffer, capacity);
}
ALSO(__readlinkat_chk, readlinkat);
ALSO(__readlink_chk, readlink);

REPLACE(char*, realpath, const char* path, char* buffer) {
  Place place;
  return locate_existing(AT_FDCWD, path, Links::kFollow, place) ? hand_over(place.name, buffer, 0) : nullptr;
}
ALSO(__realpath_chk, realpath);
REPLACE(char*, canonicalize_file_name, const char* path) { return own_realpath(path, nullptr); }

REPLACE(char*, getcwd, char* buffer, std::size_t capacity) {
  Path name;
  if (buffer && !capacity) errno = EINVAL;
  return (capacity || !buffer) && name_of(AT_FDCWD, name) ? hand_over(name, buffer, capacity) : nullptr;
}
ALSO(__getcwd_chk, getcwd);
REPLACE(char*, get_current_dir_name, void) { return own_getcwd(nullptr, 0); }

REPLACE(int, chdir, const char* path) {
  return reading(AT_FDCWD, path, Links::kFollow, [](const char* real) { return raw(SYS_chdir, real); });
}

#define ASKS_ABOUT_PATH(result, name, links)                                                                          \
  REPLACE(result, name, const char* path, long second, long third, long fourth) {                                     \
    return reading(AT_FDCWD, path, links, [&](const char* real) { return NEXT(name)(real, second, third, fourth); }); \
  }
ASKS_ABOUT_PATH(int, statfs, Links::kFollow)
ASKS_ABOUT_PATH(int, statvfs, Links::kFollow)
ASKS_ABOUT_PATH(long, pathconf, Links::kFollow)
ASKS_ABOUT_PATH(ssize_t, getxattr, Links::kFollow)
ASKS_ABOUT_PATH(ssize_t, lgetxattr, Links::kKeep)
ASKS_ABOUT_PATH(ssize_t, listxattr, Links::kFollow)
ASKS_ABOUT_PATH(ssize_t, llistxattr, Links::kKeep)
ALSO(statfs64, statfs);
ALSO(statvfs64, statvfs);

}  // namespace oomless::preload

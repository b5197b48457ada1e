// Calls that add, remove or rename entries, or change their attributes.
#include <sys/time.h>
#include <utime.h>

#include <cstdio>

#include "launch/preload/redirect/layer.h"

namespace oomless::preload {
namespace {

// A descriptor that was opened for reading may be of a real file, so these go by its name.
template <typename Action>
int changing_open_file(int descriptor, Action action) {
  struct stat status;
  if (raw(SYS_fstat, descriptor, &status) != 0) return -1;
  Path name;
  if (!status.st_nlink || !name_of(descriptor, name)) return action(Path("/proc/self/fd/", descriptor).c_str());
  return changing(AT_FDCWD, name.c_str(), Links::kFollow, action);
}

template <typename Action>
int changing_at(int folder, const char* path, int flags, Action action) {
  if (!path || (!*path && (flags & AT_EMPTY_PATH))) return changing_open_file(folder, action);
  return changing(folder, path, links_of(flags), action);
}

int why_not_replaceable(const Place& source, const Place& target) {
  if (target.name.is_within(source.name.view())) return EINVAL;
  if (!target.mode()) return 0;
  if (S_ISDIR(source.mode()) != S_ISDIR(target.mode())) return S_ISDIR(target.mode()) ? EISDIR : ENOTDIR;
  return S_ISDIR(target.mode()) && !is_empty_folder(target) ? ENOTEMPTY : 0;
}

}  // namespace

int remove_in_layer(int folder, const char* path, int flags) {
  Place place;
  if (!locate_existing(folder, path, Links::kKeep, place)) return -1;
  const bool wants_folder = flags & AT_REMOVEDIR;
  if (S_ISDIR(place.mode()) != wants_folder) return fail(wants_folder ? ENOTDIR : EISDIR);
  if (wants_folder && !is_empty_folder(place)) return fail(ENOTEMPTY);
  if (!prepare_parent(place) || !hide_lower(place)) return -1;
  return place.upper || place.direct ? raw(SYS_unlinkat, AT_FDCWD, place.for_writing().c_str(), flags) : 0;
}

REPLACE(int, unlinkat, int folder, const char* path, int flags) { return remove_in_layer(folder, path, flags); }
REPLACE(int, unlink, const char* path) { return remove_in_layer(AT_FDCWD, path, 0); }
REPLACE(int, rmdir, const char* path) { return remove_in_layer(AT_FDCWD, path, AT_REMOVEDIR); }
REPLACE(int, remove, const char* path) { return own_unlink(path) == 0 ? 0 : errno == EISDIR ? own_rmdir(path) : -1; }

REPLACE(int, renameat2, int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  if (flags & ~RENAME_NOREPLACE) return fail(EINVAL);
  Place source, target;
  if (!locate_existing(from_folder, from, Links::kKeep, source)) return -1;
  if (!locate(to_folder, to, Links::kKeep, target)) return -1;
  if (flags && target.mode()) return fail(EEXIST);
  if (source.name.view() == target.name.view()) return 0;
  if (const int error = why_not_replaceable(source, target)) return fail(error);
  if (!prepare_parent(target) || !copy_up_tree(source)) return -1;
  if (raw(SYS_rename, source.for_writing().c_str(), target.for_writing().c_str()) != 0) return -1;
  return hide_lower(source) && hide_lower(target) ? 0 : -1;
}
REPLACE(int, renameat, int from_folder, const char* from, int to_folder, const char* to) {
  return own_renameat2(from_folder, from, to_folder, to, 0);
}
REPLACE(int, rename, const char* from, const char* to) { return own_renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

REPLACE(int, linkat, int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return creating(to_folder, to, [&](const char* target) {
    return changing(from_folder, from, flags & AT_SYMLINK_FOLLOW ? Links::kFollow : Links::kKeep,
                    [&](const char* source) { return raw(SYS_link, source, target); });
  });
}
REPLACE(int, link, const char* from, const char* to) { return own_linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

REPLACE(int, symlinkat, const char* target, int folder, const char* path) {
  return creating(folder, path, [&](const char* real) { return raw(SYS_symlink, target, real); });
}
REPLACE(int, symlink, const char* target, const char* path) { return own_symlinkat(target, AT_FDCWD, path); }

REPLACE(int, mkdirat, int folder, const char* path, mode_t mode) {
  return creating(folder, path, [&](const char* real) { return raw(SYS_mkdir, real, mode); });
}
REPLACE(int, mkdir, const char* path, mode_t mode) { return own_mkdirat(AT_FDCWD, path, mode); }

REPLACE(int, mkfifoat, int folder, const char* path, mode_t mode) {
  return creating(folder, path, [&](const char* real) { return raw(SYS_mknod, real, mode | S_IFIFO, 0); });
}
REPLACE(int, mkfifo, const char* path, mode_t mode) { return own_mkfifoat(AT_FDCWD, path, mode); }

REPLACE(int, truncate, const char* path, off_t size) {
  return changing(AT_FDCWD, path, Links::kFollow, [&](const char* real) { return raw(SYS_truncate, real, size); });
}
ALSO(truncate64, truncate);

REPLACE(int, fchmodat, int folder, const char* path, mode_t mode, int flags) {
  return changing_at(folder, path, flags, [&](const char* real) {
    // The kernel would follow the link, out of the layer.
    if ((flags & AT_SYMLINK_NOFOLLOW) && S_ISLNK(mode_of(Path(real)))) return fail(EOPNOTSUPP);
    return raw(SYS_chmod, real, mode);
  });
}
REPLACE(int, chmod, const char* path, mode_t mode) { return own_fchmodat(AT_FDCWD, path, mode, 0); }
REPLACE(int, lchmod, const char* path, mode_t mode) { return own_fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW); }
REPLACE(int, fchmod, int descriptor, mode_t mode) { return own_fchmodat(descriptor, nullptr, mode, 0); }

REPLACE(int, fchownat, int folder, const char* path, uid_t user, gid_t group, int flags) {
  return changing_at(folder, path, flags, [&](const char* real) {
    return raw(SYS_fchownat, AT_FDCWD, real, user, group, flags & AT_SYMLINK_NOFOLLOW);
  });
}
REPLACE(int, chown, const char* path, uid_t user, gid_t group) { return own_fchownat(AT_FDCWD, path, user, group, 0); }
REPLACE(int, lchown, const char* path, uid_t user, gid_t group) {
  return own_fchownat(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW);
}
REPLACE(int, fchown, int descriptor, uid_t user, gid_t group) {
  return own_fchownat(descriptor, nullptr, user, group, 0);
}

REPLACE(int, utimensat, int folder, const char* path, const timespec* times, int flags) {
  return changing_at(folder, path, flags, [&](const char* real) {
    return raw(SYS_utimensat, AT_FDCWD, real, times, flags & AT_SYMLINK_NOFOLLOW);
  });
}
REPLACE(int, futimens, int descriptor, const timespec* times) { return own_utimensat(descriptor, nullptr, times, 0); }

static int set_times(int folder, const char* path, const timeval* times, int flags) {
  if (!times) return own_utimensat(folder, path, nullptr, flags);
  const std::array<timespec, 2> exact{
      {{times[0].tv_sec, times[0].tv_usec * 1000}, {times[1].tv_sec, times[1].tv_usec * 1000}}};
  return own_utimensat(folder, path, exact.data(), flags);
}
REPLACE(int, utimes, const char* path, const timeval* times) { return set_times(AT_FDCWD, path, times, 0); }
REPLACE(int, lutimes, const char* path, const timeval* times) {
  return set_times(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}
REPLACE(int, futimes, int descriptor, const timeval* times) { return set_times(descriptor, nullptr, times, 0); }
REPLACE(int, utime, const char* path, const utimbuf* times) {
  return changing(AT_FDCWD, path, Links::kFollow, [&](const char* real) { return raw(SYS_utime, real, times); });
}

#define CHANGES_ATTRIBUTE(name)                                                                                  \
  REPLACE(int, name, const char* path, const char* key, const void* value, std::size_t size, int flags) {        \
    return changing(AT_FDCWD, path, Links::kFollow,                                                              \
                    [&](const char* real) { return raw(SYS_##name, real, key, value, size, flags); });           \
  }                                                                                                              \
  REPLACE(int, l##name, const char* path, const char* key, const void* value, std::size_t size, int flags) {     \
    return changing(AT_FDCWD, path, Links::kKeep,                                                                \
                    [&](const char* real) { return raw(SYS_l##name, real, key, value, size, flags); });          \
  }                                                                                                              \
  REPLACE(int, f##name, int descriptor, const char* key, const void* value, std::size_t size, int flags) {       \
    return changing_open_file(descriptor,                                                                        \
                              [&](const char* real) { return raw(SYS_##name, real, key, value, size, flags); }); \
  }
CHANGES_ATTRIBUTE(setxattr)
CHANGES_ATTRIBUTE(removexattr)

}  // namespace oomless::preload

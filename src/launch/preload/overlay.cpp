// The library for runs in namespaces. The kernel does the confining; this only smooths two edges.
#include <cstdio>

#include "launch/preload/network_log.h"
#include "launch/preload/tree.h"

namespace oomless::preload {
namespace {

Path absolute(int folder, const char* path) {
  return path[0] == '/' || folder == AT_FDCWD ? Path(path) : Path("/proc/self/fd/", folder, "/", path);
}

bool copy_tree(const Path& source, const Path& target) {
  if (!copy_entry(source, target)) return false;
  if (!S_ISDIR(mode_of(source))) return true;
  for (const Entry& entry : list_folder(source)) {
    if (!is_dots(entry) && !copy_tree(Path(source, "/", entry.name), Path(target, "/", entry.name))) return false;
  }
  return true;
}

}  // namespace

// An ordinary user's overlay cannot rename a folder that it did not create, and one file system may have become
// several overlays.
REPLACE(int, renameat2, int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  const int result = flags ? raw(SYS_renameat2, from_folder, from, to_folder, to, flags)
                           : raw(SYS_renameat, from_folder, from, to_folder, to);
  if (result == 0 || errno != EXDEV || (flags & ~RENAME_NOREPLACE)) return result;
  const Path source = absolute(from_folder, from);
  Path target = absolute(to_folder, to);
  while (target.view().ends_with('/')) target.drop_last_component();
  const Path staged(target, ".", raw(SYS_gettid), ".moving");
  if (copy_tree(source, staged) && raw(SYS_renameat2, AT_FDCWD, staged.c_str(), AT_FDCWD, target.c_str(), flags) == 0) {
    remove_tree(source);
    return 0;
  }
  const int error = errno;
  remove_tree(staged);
  return fail(error);
}

REPLACE(int, renameat, int from_folder, const char* from, int to_folder, const char* to) {
  return own_renameat2(from_folder, from, to_folder, to, 0);
}

REPLACE(int, rename, const char* from, const char* to) { return own_renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

REPLACE(int, connect, int socket, const sockaddr* address, socklen_t size) {
  const int result = NEXT(connect)(socket, address, size);
  // A connection in progress is noted as well: oomless drops the ports that the run served.
  if (result != 0) note_refused(address, size);
  return result;
}

REPLACE(int, listen, int socket, int backlog) {
  const int result = raw(SYS_listen, socket, backlog);
  if (result == 0) note_server(socket);
  return result;
}

}  // namespace oomless::preload

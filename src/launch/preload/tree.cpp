#include "launch/preload/tree.h"

#include <dirent.h>
#include <unistd.h>

#include <algorithm>

namespace oomless::preload {
namespace {

bool copy_range(int source, int target, off_t offset, off_t end) {
  if (::lseek(target, offset, SEEK_SET) < 0) return false;
  while (offset < end) {
    const int copied = raw(SYS_sendfile, target, source, &offset, std::min<off_t>(end - offset, 1 << 30));
    if (copied == 0) break;
    if (copied < 0 && errno != EINTR) return false;
  }
  return true;
}

bool copy_content(const Path& path, int target, off_t size) {
  const int source = raw(SYS_open, path.c_str(), O_RDONLY | O_CLOEXEC);
  bool copied = source >= 0 && ::ftruncate(target, size) == 0;
  for (off_t offset = 0; copied && offset < size;) {
    const off_t data = ::lseek(source, offset, SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    const off_t end = data < 0 ? size : ::lseek(source, data, SEEK_HOLE);
    copied = end > offset && copy_range(source, target, std::max(data, offset), end);
    offset = end;
  }
  close_quietly(source);
  return copied;
}

bool copy_file(const Path& source, const Path& target, off_t size) {
  const int descriptor = raw(SYS_open, target.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (descriptor < 0) return false;
  const bool copied = size == 0 || copy_content(source, descriptor, size);
  close_quietly(descriptor);
  return copied;
}

}  // namespace

std::vector<Entry> list_folder(const Path& folder) {
  std::vector<Entry> entries;
  const int descriptor = raw(SYS_open, folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return entries;
  std::vector<char> buffer(1 << 15);
  for (int size = 0; (size = raw(SYS_getdents64, descriptor, buffer.data(), buffer.size())) > 0;) {
    for (int offset = 0; offset < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer.data() + offset);
      entries.push_back({entry->d_name, entry->d_ino, entry->d_type});
      offset += entry->d_reclen;
    }
  }
  close_quietly(descriptor);
  return entries;
}

bool copy_entry(const Path& source, const Path& target, bool with_content) {
  struct stat status;
  if (raw(SYS_lstat, source.c_str(), &status) != 0) return false;
  if (S_ISLNK(status.st_mode)) {
    Path link;
    return link.read_link(source.c_str()) && raw(SYS_symlink, link.c_str(), target.c_str()) == 0;
  }
  if (S_ISDIR(status.st_mode)) {
    status.st_mode |= S_IRWXU;  // the copy is ours even where the original is another user's
    if (raw(SYS_mkdir, target.c_str(), S_IRWXU) != 0) return false;
  } else if (S_ISREG(status.st_mode)) {
    if (!copy_file(source, target, with_content ? status.st_size : 0)) return false;
  } else if (raw(SYS_mknod, target.c_str(), S_ISSOCK(status.st_mode) ? S_IFSOCK : S_IFIFO, 0) != 0) {
    return false;
  }
  const std::array<timespec, 2> times{status.st_atim, status.st_mtim};
  raw(SYS_utimensat, AT_FDCWD, target.c_str(), times.data(), 0);
  return raw(SYS_chmod, target.c_str(), status.st_mode & ALLPERMS) == 0;
}

bool remove_tree(const Path& path) {
  if (!S_ISDIR(mode_of(path))) return raw(SYS_unlink, path.c_str()) == 0;
  for (const Entry& entry : list_folder(path)) {
    if (!is_dots(entry)) remove_tree(Path(path, "/", entry.name));
  }
  return raw(SYS_rmdir, path.c_str()) == 0;
}

}  // namespace oomless::preload

// Folder listings. The stream stays libc's; a folder that the run has touched is read from a merged list beside it.
#include <dirent.h>
#include <glob.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "launch/preload/redirect/layer.h"

namespace oomless::preload {
namespace {

struct Listing {
  std::vector<Entry> entries;
  std::size_t next = 0;
  dirent current{};
};

std::mutex listings_lock;

// Never destroyed, as other libraries list folders while the process exits.
std::map<DIR*, Listing>& listings() {
  static auto* const all = new std::map<DIR*, Listing>;
  return *all;
}

__attribute__((constructor)) void survive_forks() {
  const auto unlock = [] { listings_lock.unlock(); };
  ::pthread_atfork([] { listings_lock.lock(); }, unlock, unlock);
}

Listing* listing_of(DIR* stream) {
  const std::lock_guard lock(listings_lock);
  const auto found = listings().find(stream);
  return found == listings().end() ? nullptr : &found->second;
}

void attach_listing(DIR* stream) {
  const int error = errno;
  if (Place place; locate(::dirfd(stream), ".", Links::kFollow, place) && place.is_merged()) {
    Listing listing{list_merged(place)};
    const std::lock_guard lock(listings_lock);
    listings()[stream] = std::move(listing);
  }
  errno = error;
}

}  // namespace

REPLACE(DIR*, fdopendir, int descriptor) {
  DIR* stream = NEXT(fdopendir)(descriptor);
  if (stream) attach_listing(stream);
  return stream;
}

REPLACE(DIR*, opendir, const char* path) {
  const int descriptor = open_in_layer(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_NONBLOCK | O_CLOEXEC, 0);
  return descriptor < 0 ? nullptr : own_fdopendir(descriptor);
}

REPLACE(dirent*, readdir, DIR* stream) {
  Listing* listing = listing_of(stream);
  if (!listing) return NEXT(readdir)(stream);
  if (listing->next == listing->entries.size()) return nullptr;
  const Entry& entry = listing->entries[listing->next++];
  listing->current = {entry.inode, static_cast<off_t>(listing->next), sizeof(dirent), entry.type, {}};
  entry.name.copy(listing->current.d_name, NAME_MAX);
  return &listing->current;
}
ALSO(readdir64, readdir);

REPLACE(void, rewinddir, DIR* stream) {
  NEXT(rewinddir)(stream);
  attach_listing(stream);
}

REPLACE(int, closedir, DIR* stream) {
  {
    const std::lock_guard lock(listings_lock);
    listings().erase(stream);
  }
  return NEXT(closedir)(stream);
}

REPLACE(int, glob, const char* pattern, int flags, int (*on_error)(const char*, int), glob_t* found) {
  if (!(flags & GLOB_ALTDIRFUNC)) {
    found->gl_opendir = [](const char* path) -> void* { return own_opendir(path); };
    found->gl_readdir = [](void* stream) { return own_readdir(static_cast<DIR*>(stream)); };
    found->gl_closedir = [](void* stream) { own_closedir(static_cast<DIR*>(stream)); };
    found->gl_stat = ::stat;
    found->gl_lstat = ::lstat;
  }
  return NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
ALSO(glob64, glob);

}  // namespace oomless::preload

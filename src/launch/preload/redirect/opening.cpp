// Opening files. libc's own functions reach the kernel without passing through open(), so each is replaced.
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "launch/preload/redirect/layer.h"

namespace oomless::preload {
namespace {

bool is_harmless_to_write(const Path& name) {
  const bool of_a_process = name.view().starts_with("/proc/") && name.view()[6] >= '0' && name.view()[6] <= '9';
  return of_a_process || (name.view().starts_with("/dev/nvidia") && may_use_gpu()) ||
         name.is_within(sandbox_folder()) ||
         std::ranges::any_of(layout::kHarmlessDevices, [&](const char* device) { return name.is_within(device); });
}

int flags_of_stream(std::string_view mode) {
  mode = mode.substr(0, mode.find(','));
  const auto has = [&](char letter) { return mode.find(letter) != std::string_view::npos; };
  const int access = has('+') ? O_RDWR : has('r') ? O_RDONLY : O_WRONLY;
  return access | (has('w') ? O_CREAT | O_TRUNC : 0) | (has('a') ? O_CREAT | O_APPEND : 0) | (has('x') ? O_EXCL : 0) |
         (has('e') ? O_CLOEXEC : 0);
}

FILE* stream_of(int descriptor, const char* mode) {
  if (descriptor < 0) return nullptr;
  if (mode[0] == 'a' && !std::strchr(mode, '+')) ::lseek(descriptor, 0, SEEK_END);
  FILE* stream = ::fdopen(descriptor, mode);
  if (!stream) close_quietly(descriptor);
  return stream;
}

template <typename Create>
int with_fresh_name(char* pattern, int suffix_size, Create create) {
  constexpr std::string_view kBlank = "XXXXXX", kLetters = "abcdefghijklmnopqrstuvwxyz0123456789";
  const std::size_t size = std::strlen(pattern);
  if (suffix_size < 0 || size < kBlank.size() + suffix_size) return fail(EINVAL);
  char* blank = pattern + size - suffix_size - kBlank.size();
  if (std::string_view(blank, kBlank.size()) != kBlank) return fail(EINVAL);
  for (;;) {
    timespec now{};
    ::clock_gettime(CLOCK_REALTIME, &now);
    unsigned long noise = now.tv_nsec + now.tv_sec * raw(SYS_gettid);
    for (std::size_t index = 0; index < kBlank.size(); ++index, noise /= kLetters.size()) {
      blank[index] = kLetters[noise % kLetters.size()];
    }
    if (const int result = create(pattern); result >= 0 || errno != EEXIST) return result;
  }
}

Path shared_memory(const char* prefix, const char* name) {
  return Path("/dev/shm/", prefix, name + std::strspn(name, "/"));
}

}  // namespace

int open_in_layer(int folder, const char* path, int flags, mode_t mode) {
  const bool exclusive = (flags & O_CREAT) && (flags & O_EXCL);
  const bool writes = !(flags & O_PATH) && ((flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC));
  Place place;
  if (!locate(folder, path, exclusive || (flags & O_NOFOLLOW) ? Links::kKeep : Links::kFollow, place)) return -1;
  if (!place.mode() && !(flags & O_CREAT)) return fail(ENOENT);
  if (place.mode() && exclusive) return fail(EEXIST);
  if (place.mode() && !writes) return raw(SYS_open, place.for_reading().c_str(), flags & ~O_CREAT, 0);
  if (place.direct) {
    if (!is_harmless_to_write(place.name)) return fail(EROFS);
  } else if (!(place.mode() ? copy_up(place, !(flags & O_TRUNC)) : prepare_parent(place))) {
    return -1;
  }
  return raw(SYS_open, place.for_writing().c_str(), flags, mode);
}

// On x86-64 an optional integer argument arrives as a fixed one does.
REPLACE(int, open, const char* path, int flags, mode_t mode) { return open_in_layer(AT_FDCWD, path, flags, mode); }
ALSO(open64, open);
ALSO(__open_2, open);
ALSO(__open64_2, open);

REPLACE(int, openat, int folder, const char* path, int flags, mode_t mode) {
  return open_in_layer(folder, path, flags, mode);
}
ALSO(openat64, openat);
ALSO(__openat_2, openat);
ALSO(__openat64_2, openat);

REPLACE(int, creat, const char* path, mode_t mode) { return own_open(path, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALSO(creat64, creat);

REPLACE(FILE*, fopen, const char* path, const char* mode) {
  return stream_of(own_open(path, flags_of_stream(mode), DEFFILEMODE), mode);
}
ALSO(fopen64, fopen);

// Swaps the descriptor under the stream, which keeps its direction.
REPLACE(FILE*, freopen, const char* path, const char* mode, FILE* stream) {
  std::fflush(stream);
  if (!path) return stream;
  const int flags = flags_of_stream(mode), descriptor = own_open(path, flags, DEFFILEMODE);
  if (descriptor < 0) return nullptr;
  if (descriptor != ::fileno(stream)) {
    ::dup3(descriptor, ::fileno(stream), flags & O_CLOEXEC);
    close_quietly(descriptor);
  }
  std::clearerr(stream);
  return stream;
}
ALSO(freopen64, freopen);

REPLACE(int, mkostemps, char* pattern, int suffix_size, int flags) {
  return with_fresh_name(pattern, suffix_size, [&](const char* path) {
    return own_open(path, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
  });
}
REPLACE(int, mkstemps, char* pattern, int suffix_size) { return own_mkostemps(pattern, suffix_size, 0); }
REPLACE(int, mkostemp, char* pattern, int flags) { return own_mkostemps(pattern, 0, flags); }
REPLACE(int, mkstemp, char* pattern) { return own_mkostemps(pattern, 0, 0); }
ALSO(mkostemps64, mkostemps);
ALSO(mkstemps64, mkstemps);
ALSO(mkostemp64, mkostemp);
ALSO(mkstemp64, mkstemp);

REPLACE(char*, mkdtemp, char* pattern) {
  const auto make_folder = [](const char* path) {
    return creating(AT_FDCWD, path, [](const char* real) { return raw(SYS_mkdir, real, S_IRWXU); });
  };
  return with_fresh_name(pattern, 0, make_folder) == 0 ? pattern : nullptr;
}

REPLACE(FILE*, tmpfile, void) {
  std::array<char, 16> path{"/tmp/tmpXXXXXX"};
  const int descriptor = own_mkstemp(path.data());
  if (descriptor >= 0) remove_in_layer(AT_FDCWD, path.data(), 0);
  return stream_of(descriptor, "w+");
}
ALSO(tmpfile64, tmpfile);

REPLACE(int, shm_open, const char* name, int flags, mode_t mode) {
  return own_open(shared_memory("", name).c_str(), flags | O_CLOEXEC | O_NOFOLLOW, mode);
}
REPLACE(int, shm_unlink, const char* name) { return remove_in_layer(AT_FDCWD, shared_memory("", name).c_str(), 0); }

// As in libc, a named semaphore is a shared one in a mapped file.
REPLACE(sem_t*, sem_open, const char* name, int flags, mode_t mode, unsigned value) {
  const int descriptor =
      own_open(shared_memory("sem.", name).c_str(), (flags & (O_CREAT | O_EXCL)) | O_RDWR | O_CLOEXEC, mode);
  if (descriptor < 0) return SEM_FAILED;
  sem_t initial{};
  ::lockf(descriptor, F_LOCK, 0);
  const bool ready = ::lseek(descriptor, 0, SEEK_END) > 0 ||
                     (::sem_init(&initial, 1, value) == 0 && ::write(descriptor, &initial, sizeof initial) > 0);
  void* mapping =
      ready ? ::mmap(nullptr, sizeof initial, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  close_quietly(descriptor);
  return mapping == MAP_FAILED ? SEM_FAILED : static_cast<sem_t*>(mapping);
}
REPLACE(int, sem_close, sem_t* semaphore) { return ::munmap(semaphore, sizeof *semaphore); }
REPLACE(int, sem_unlink, const char* name) { return remove_in_layer(AT_FDCWD, shared_memory("sem.", name).c_str(), 0); }

}  // namespace oomless::preload

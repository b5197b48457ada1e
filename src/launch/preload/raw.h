// The ground that the preloaded libraries stand on. Paths live on the stack, because malloc and signal handlers
// open files too.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <string_view>

#include "launch/layout.h"

// Defines the C function `name` under another C++ name, so that libc's own declaration cannot clash with it.
#define REPLACE(result, name, ...)                                                             \
  extern "C" __attribute__((visibility("default"))) result own_##name(__VA_ARGS__) asm(#name); \
  result own_##name(__VA_ARGS__)
#define ALSO(alias_name, name) \
  extern "C" __attribute__((visibility("default"), alias(#name))) decltype(own_##name) own_##alias_name asm(#alias_name)
// The function that `name` replaces.
#define NEXT(name)                                                                             \
  ([] {                                                                                        \
    static const auto next = reinterpret_cast<decltype(&own_##name)>(dlsym(RTLD_NEXT, #name)); \
    return next;                                                                               \
  }())

namespace oomless::preload {
namespace layout = launch::layout;

inline int fail(int error) {
  errno = error;
  return -1;
}

long call_with_pass(long number, const std::array<long, 5>& arguments);
// As libc's syscall() would make it.
long system_call(long number, const std::array<long, 6>& arguments);

// A system call that the seccomp filter lets through. Returns -1 and sets errno, as libc does.
template <typename... Arguments>
int raw(long number, Arguments... arguments) {
  return static_cast<int>(call_with_pass(number, {(long)arguments...}));
}

class Path {
 public:
  template <typename... Parts>
  explicit Path(const Parts&... parts) {
    text_[0] = '\0';
    (append(parts), ...);
  }
  Path(const Path& other) : Path(other.view()) {}
  Path& operator=(const Path& other) {
    if (this != &other) cut(0).append(other.view());
    return *this;
  }

  // A path that grows too long stays too long for the kernel, which then refuses it.
  Path& append(std::string_view part) {
    size_ += part.copy(text_.data() + size_, PATH_MAX - size_);
    return cut(size_);
  }
  Path& append(const Path& other) { return append(other.view()); }
  Path& append(unsigned long number);
  Path& cut(std::size_t size) {
    text_[size_ = size] = '\0';
    return *this;
  }
  Path& drop_last_component() {
    const std::size_t slash = view().rfind('/');
    return cut(slash == std::string_view::npos ? 0 : slash);
  }
  bool read_link(const char* link);

  [[nodiscard]] std::string_view view() const { return {text_.data(), size_}; }
  // The root is kept as the empty path, so that every component is "/name".
  [[nodiscard]] const char* c_str() const { return size_ ? text_.data() : "/"; }
  [[nodiscard]] bool is_within(std::string_view folder) const {
    return view().starts_with(folder) && (size_ == folder.size() || text_[folder.size()] == '/');
  }

 private:
  std::array<char, PATH_MAX + 1> text_;
  std::size_t size_ = 0;
};

std::string_view sandbox_folder();
bool may_use_gpu();
// The type and permissions of `path` itself; 0 and errno if there is none.
mode_t mode_of(const Path& path);
// Closes without touching errno.
void close_quietly(int descriptor);

}  // namespace oomless::preload

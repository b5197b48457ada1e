// Starting programs and loading libraries that the run itself has built, and staying loaded in every child.
#include <alloca.h>
#include <unistd.h>

#include <cstdlib>

#include "launch/preload/redirect/layer.h"

namespace oomless::preload {
namespace {

using Strings = char* const*;

// The real path stays as it was given unless the layer changes it: Python finds its environment by it.
bool find_program(const char* path, Path& program) {
  Place place;
  if (!locate_existing(AT_FDCWD, path, Links::kFollow, place)) return false;
  struct stat given, found;
  const Path real = place.for_reading();
  const bool same = raw(SYS_stat, path, &given) == 0 && raw(SYS_stat, real.c_str(), &found) == 0 &&
                    given.st_ino == found.st_ino && given.st_dev == found.st_dev;
  program = same ? Path(path) : real;
  return true;
}

bool search_program(const char* name, Path& program) {
  if (std::strchr(name, '/')) return find_program(name, program);
  const char* folders = std::getenv("PATH");
  for (std::string_view rest = folders ? folders : "/bin:/usr/bin";;) {
    const std::string_view folder = rest.substr(0, rest.find(':'));
    if (find_program(Path(folder.empty() ? "." : folder, "/", name).c_str(), program) &&
        raw(SYS_access, program.c_str(), X_OK) == 0 && !S_ISDIR(mode_of(program))) {
      return true;
    }
    if (folder.size() == rest.size()) return fail(ENOENT) == 0;
    rest.remove_prefix(folder.size() + 1);
  }
}

const char* own_file() {
  static const char* const file = [] {
    Dl_info library{};
    ::dladdr(reinterpret_cast<void*>(&find_program), &library);
    return library.dli_fname;
  }();
  return file;
}

// Before a vfork, where the loader's lock must not be taken.
__attribute__((constructor)) void remember_own_file() { own_file(); }

// A child that is given an environment of its own would otherwise lose the layer.
template <typename Start>
int with_layer_kept(Strings environment, Start start) {
  constexpr std::string_view kPreload = "LD_PRELOAD=";
  std::size_t count = 0;
  while (environment && environment[count]) ++count;
  auto** kept = static_cast<const char**>(alloca((count + 3) * sizeof(char*)));
  const char** end = kept;
  const Path folder(layout::kFolderVariable, "=", sandbox_folder());
  Path preload(kPreload);
  for (std::size_t index = 0; index < count; ++index) {
    const std::string_view variable = environment[index];
    if (variable.starts_with(kPreload)) {
      preload = Path(variable);
    } else if (variable != folder.view()) {
      *end++ = environment[index];
    }
  }
  if (preload.view().find(own_file()) == std::string_view::npos) preload.append(":").append(own_file());
  *end++ = preload.c_str();
  *end++ = folder.c_str();
  *end = nullptr;
  return start(const_cast<Strings>(kept));
}

}  // namespace

REPLACE(int, execve, const char* path, Strings words, Strings environment) {
  Path program;
  if (!find_program(path, program)) return -1;
  return with_layer_kept(environment, [&](Strings kept) { return raw(SYS_execve, program.c_str(), words, kept); });
}
REPLACE(int, execv, const char* path, Strings words) { return own_execve(path, words, environ); }

REPLACE(int, execvpe, const char* name, Strings words, Strings environment) {
  Path program;
  if (!search_program(name, program)) return -1;
  return with_layer_kept(environment, [&](Strings kept) { return NEXT(execvpe)(program.c_str(), words, kept); });
}
REPLACE(int, execvp, const char* name, Strings words) { return own_execvpe(name, words, environ); }

REPLACE(int, posix_spawn, pid_t* child, const char* path, const void* actions, const void* attributes, Strings words,
        Strings environment) {
  Path program;
  if (!find_program(path, program)) return errno;
  return with_layer_kept(environment, [&](Strings kept) {
    return NEXT(posix_spawn)(child, program.c_str(), actions, attributes, words, kept);
  });
}
REPLACE(int, posix_spawnp, pid_t* child, const char* name, const void* actions, const void* attributes, Strings words,
        Strings environment) {
  Path program;
  if (!search_program(name, program)) return errno;
  return own_posix_spawn(child, program.c_str(), actions, attributes, words, environment);
}

struct Load {
  const char* path;
  void* next_dlopen;
};

extern "C" __attribute__((used)) Load oomless_prepare_load(const char* path) {
  static void* const next_dlopen = ::dlsym(RTLD_NEXT, "dlopen");
  static thread_local std::array<char, PATH_MAX + 1> real;
  if (Path library; path && std::strchr(path, '/') && find_program(path, library) && library.view() != path) {
    path = static_cast<char*>(std::memcpy(real.data(), library.c_str(), library.view().size() + 1));
  }
  return {path, next_dlopen};
}

// dlopen searches the run path of the library that its return address lies in, so it is jumped to, not called.
asm(R"(
  .pushsection .text
  .globl dlopen
  .type dlopen, @function
dlopen:
  push %rsi
  call oomless_prepare_load
  pop %rsi
  mov %rax, %rdi
  jmp *%rdx
  .popsection
)");

}  // namespace oomless::preload

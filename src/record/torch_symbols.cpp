#include "record/torch_symbols.h"

#include <dlfcn.h>

namespace oomless::record::torch {

void* symbol(const char* library, const char* name) {
  void* handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? ::dlsym(handle, name) : nullptr;
}

bool grad_enabled() {
  static auto* const ask = reinterpret_cast<bool (*)()>(symbol("libc10.so", "_ZN3c108GradMode10is_enabledEv"));
  return ask && ask();
}

std::uint64_t next_sequence_number() {
  static auto* const peek =
      reinterpret_cast<std::uint64_t (*)()>(symbol("libtorch_cpu.so", "_ZN2at15sequence_number4peekEv"));
  return peek ? peek() : 0;
}

std::int64_t current_stream(int device) {
  struct Stream {
    std::int8_t device_type, device;
    std::int64_t id;
  };
  static auto* const ask =
      reinterpret_cast<Stream (*)(std::int8_t)>(symbol("libc10_cuda.so", "_ZN3c104cuda20getCurrentCUDAStreamEa"));
  return ask ? ask(static_cast<std::int8_t>(device)).id : 0;
}

}  // namespace oomless::record::torch

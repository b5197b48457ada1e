#include "record/torch_symbols.h"

#include <dlfcn.h>
#include <sys/mman.h>

namespace oomless::record::torch {
namespace {

// c10::cuda::CUDAStream
struct C10Stream {
  std::int8_t device_type, device;
  std::int64_t id;
};

}  // namespace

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
  static auto* const ask =
      reinterpret_cast<C10Stream (*)(std::int8_t)>(symbol("libc10_cuda.so", "_ZN3c104cuda20getCurrentCUDAStreamEa"));
  return ask ? ask(static_cast<std::int8_t>(device)).id : 0;
}

void* stream_handle(int device, std::int64_t number) {
  constexpr std::int8_t kCuda = 1;
  static auto* const ask =
      reinterpret_cast<void* (*)(const C10Stream*)>(symbol("libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv"));
  const C10Stream stream{kCuda, static_cast<std::int8_t>(device), number};
  return ask && number ? ask(&stream) : nullptr;
}

bool replace_allocate(void* allocator, Allocate replacement, Allocate& real) {
  if (real) return true;
  if (!allocator) return false;
  Allocate* slot = *static_cast<Allocate**>(allocator) + 2;  // after the two destructors
  void* page = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(slot) / 4096 * 4096);
  if (::mprotect(page, 4096, PROT_READ | PROT_WRITE) != 0) return false;
  real = *slot;
  *slot = replacement;
  return true;
}

}  // namespace oomless::record::torch

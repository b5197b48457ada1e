// NVML, so that pynvml and PyTorch's own queries agree with the runtime. It numbers cards, not visible devices.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "vgpu/api.h"
#include "vgpu/machine.h"

namespace oomless::vgpu {

VGPU_API int cudaDriverGetVersion(int* version);

namespace {

enum NvmlStatus : int { kNvmlInvalidArgument = 2, kNvmlNotSupported = 3, kNvmlNotFound = 6, kNvmlTooSmall = 7 };

// A handle is the card's number plus one.
using Card = std::uintptr_t;
int number_of(Card card) { return static_cast<int>(card - 1); }

int write_text(char* out, unsigned room, const std::string& text) {
  if (text.size() >= room) return kNvmlTooSmall;
  std::memcpy(out, text.c_str(), text.size() + 1);
  return kSuccess;
}

struct MemoryInfo {
  std::uint64_t total, free, used;
};

struct MemoryInfo2 {
  unsigned version;
  std::uint64_t total, reserved, free, used;
};

struct ProcessInfo {
  unsigned pid;
  std::uint64_t used;
};

struct Utilisation {
  unsigned cores, memory;
};

}  // namespace

VGPU_API const char* nvmlErrorString(int status) {
  return status == kSuccess ? "Success" : status == kNvmlNotSupported ? "Not Supported" : "Invalid Argument";
}
VGPU_API int nvmlSystemGetDriverVersion(char* text, unsigned room) { return write_text(text, room, "999.00.00"); }
VGPU_API int nvmlSystemGetNVMLVersion(char* text, unsigned room) { return write_text(text, room, "13.999.00.00"); }
VGPU_API int nvmlSystemGetCudaDriverVersion(int* version) { return cudaDriverGetVersion(version); }
VGPU_API int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

VGPU_API int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, profile().count); }
VGPU_API int nvmlDeviceGetCount(unsigned* count) { return nvmlDeviceGetCount_v2(count); }
VGPU_API int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card* card) {
  return index < static_cast<unsigned>(profile().count) ? answer(card, index + 1) : kNvmlInvalidArgument;
}
VGPU_API int nvmlDeviceGetHandleByIndex(unsigned index, Card* card) {
  return nvmlDeviceGetHandleByIndex_v2(index, card);
}
VGPU_API int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Card* card) {
  const char* bus = std::strchr(id, ':');
  return bus ? nvmlDeviceGetHandleByIndex_v2(std::strtoul(bus + 1, nullptr, 16) - 1, card) : kNvmlInvalidArgument;
}
VGPU_API int nvmlDeviceGetHandleByUUID(const char* uuid, Card* card) {
  for (int index = 0; index < profile().count; ++index) {
    if (uuid_text(index) == uuid) return answer(card, index + 1);
  }
  return kNvmlNotFound;
}

VGPU_API int nvmlDeviceGetIndex(Card card, unsigned* index) { return answer(index, number_of(card)); }
VGPU_API int nvmlDeviceGetMinorNumber(Card card, unsigned* index) { return answer(index, number_of(card)); }
VGPU_API int nvmlDeviceGetName(Card /*card*/, char* text, unsigned room) {
  return write_text(text, room, profile().name);
}
VGPU_API int nvmlDeviceGetUUID(Card card, char* text, unsigned room) {
  return write_text(text, room, uuid_text(number_of(card)));
}
VGPU_API int nvmlDeviceGetCudaComputeCapability(Card /*card*/, int* major, int* minor) {
  answer(major, profile().capability / 10);
  return answer(minor, profile().capability % 10);
}
VGPU_API int nvmlDeviceGetUtilizationRates(Card /*card*/, Utilisation* rates) { return answer(rates, Utilisation{}); }

VGPU_API int nvmlDeviceGetMemoryInfo(Card card, MemoryInfo* info) {
  return answer(info, MemoryInfo{profile().capacity, free_bytes(number_of(card)), used_bytes(number_of(card))});
}
VGPU_API int nvmlDeviceGetMemoryInfo_v2(Card card, MemoryInfo2* info) {
  *info = {info->version, profile().capacity, 0, free_bytes(number_of(card)), used_bytes(number_of(card))};
  return kSuccess;
}

// Every version of the record starts with the same two fields, and only this process is listed.
VGPU_API int nvmlDeviceGetComputeRunningProcesses(Card card, unsigned* count, ProcessInfo* processes) {
  const std::size_t used = used_bytes(number_of(card));
  const bool room = *count > 0 && processes;
  *count = used ? 1 : 0;
  if (!used) return kSuccess;
  return room ? answer(processes, ProcessInfo{static_cast<unsigned>(::getpid()), used}) : kNvmlTooSmall;
}
VGPU_API int nvmlDeviceGetComputeRunningProcesses_v2(Card card, unsigned* count, ProcessInfo* processes) {
  return nvmlDeviceGetComputeRunningProcesses(card, count, processes);
}
VGPU_API int nvmlDeviceGetComputeRunningProcesses_v3(Card card, unsigned* count, ProcessInfo* processes) {
  return nvmlDeviceGetComputeRunningProcesses(card, count, processes);
}

}  // namespace oomless::vgpu

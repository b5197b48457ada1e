// NCCL's entry points. The work is in communicator.cpp.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>

#include "vgpu/api.h"
#include "vgpu/communicator.h"
#include "vgpu/machine.h"
#include "vgpu/reduction.h"
#include "vgpu/stream_observer.h"

namespace oomless::vgpu {
namespace {

using Payloads = Communicator::Payloads;

struct UniqueId {
  std::array<char, 128> text;
};

// Reductions past NCCL's own are sums with a factor.
constexpr int kFirstScaledSum = 5;
std::mutex factors_mutex;
std::vector<double> factors;

std::string reduce_with(int operation, DataType type, const Payloads& parts) {
  if (operation < kFirstScaledSum) return reduce(parts, type, static_cast<Reduction>(operation), 1);
  const std::lock_guard lock(factors_mutex);
  return reduce(parts, type, Reduction::sum, factors[operation - kFirstScaledSum]);
}

std::string concatenate(const Payloads& parts, std::size_t offset, std::size_t bytes) {
  std::string whole;
  for (const std::string* part : parts) whole.append(*part, offset, bytes);
  return whole;
}

constexpr int kInvalidUsage = 5;
thread_local std::array<char, 128> last_nccl_error{"this call is not supported by the virtual GPU"};

// In the words of NCCL's init.cc, which names the card by its PCI address.
int refuse_shared_card(int rank, int other_rank, int card) {
  std::snprintf(last_nccl_error.data(), last_nccl_error.size(),
                "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x", rank, other_rank,
                (card + 1) << 12);
  std::fprintf(stderr, "NCCL WARN %s\n", last_nccl_error.data());  // not every PyTorch passes it on
  return kInvalidUsage;
}

// Within a group, all sends go out before any receive waits.
thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> waiting_receives;

}  // namespace

VGPU_API int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> count{0};
  const long long now = std::chrono::steady_clock::now().time_since_epoch().count();
  *id = {};
  std::snprintf(id->text.data(), id->text.size(), "%d-%llx-%d", ::getpid(), now, ++count);
  return kSuccess;
}
VGPU_API int ncclCommInitRank(Communicator** group, int size, UniqueId id, int rank) {
  auto joined = std::make_unique<Communicator>(id.text.data(), size, rank, use_device());
  if (const std::optional<int> rival = joined->rival()) return refuse_shared_card(rank, *rival, use_device());
  return answer(group, joined.release());
}
VGPU_API int ncclCommInitRankConfig(Communicator** group, int size, UniqueId id, int rank) {
  return ncclCommInitRank(group, size, id, rank);
}
VGPU_API int ncclCommInitRankScalable(Communicator** group, int size, int rank, int /*count*/, UniqueId* ids) {
  return ncclCommInitRank(group, size, ids[0], rank);
}
VGPU_API int ncclCommInitAll(Communicator** groups, int size, const int* devices) {
  for (int rank = 0; devices && rank < size; ++rank) {
    const int first = static_cast<int>(std::find(devices, devices + size, devices[rank]) - devices);
    if (first != rank) return refuse_shared_card(rank, first, card_of(devices[rank]));
  }
  for (int rank = 0; rank < size; ++rank) {
    groups[rank] = new Communicator("", size, rank, use_device(devices ? devices[rank] : rank), true);
  }
  return kSuccess;
}
VGPU_API int ncclCommSplit(Communicator* group, int colour, int key, Communicator** part) {
  return answer(part, group->split(colour, key));
}
VGPU_API int ncclCommDestroy(Communicator* group) {
  delete group;
  return kSuccess;
}
VGPU_API int ncclCommAbort(Communicator* group) { return ncclCommDestroy(group); }
VGPU_API int ncclCommCount(Communicator* group, int* size) { return answer(size, group->size()); }
VGPU_API int ncclCommUserRank(Communicator* group, int* rank) { return answer(rank, group->rank()); }
VGPU_API const char* ncclGetLastError() { return last_nccl_error.data(); }

VGPU_API int ncclRedOpCreatePreMulSum(int* operation, void* factor, DataType type) {
  observer::prepare_to_read(factor, size_of(type));
  const std::lock_guard lock(factors_mutex);
  factors.push_back(read_number(factor, type));
  return answer(operation, kFirstScaledSum + factors.size() - 1);
}

VGPU_API int ncclAllReduce(const void* source, void* target, std::size_t count, DataType type, int operation,
                           Communicator* group, Handle stream) {
  const std::size_t bytes = count * size_of(type);
  observer::collective_queued({target, bytes}, {source, bytes}, stream);
  group->collective(source, bytes, target, bytes, is_floating(type), -1,
                    [&](const Payloads& parts) { return reduce_with(operation, type, parts); });
  return kSuccess;
}
VGPU_API int ncclReduce(const void* source, void* target, std::size_t count, DataType type, int operation, int root,
                        Communicator* group, Handle stream) {
  return ncclAllReduce(source, group->rank() == root ? target : nullptr, count, type, operation, group, stream);
}
VGPU_API int ncclReduceScatter(const void* source, void* target, std::size_t count, DataType type, int operation,
                               Communicator* group, Handle stream) {
  const std::size_t bytes = count * size_of(type);
  observer::collective_queued({target, bytes}, {source, bytes * group->size()}, stream);
  group->collective(source, bytes * group->size(), target, bytes, is_floating(type), -1, [&](const Payloads& parts) {
    return reduce_with(operation, type, parts).substr(bytes * group->rank(), bytes);
  });
  return kSuccess;
}
VGPU_API int ncclBroadcast(const void* source, void* target, std::size_t count, DataType type, int root,
                           Communicator* group, Handle stream) {
  const std::size_t bytes = count * size_of(type);
  observer::collective_queued({group->rank() == root && target == source ? nullptr : target, bytes},
                              {group->rank() == root ? source : nullptr, bytes}, stream);
  group->collective(source, bytes, target, bytes, is_floating(type), root,
                    [](const Payloads& parts) { return *parts.front(); });
  return kSuccess;
}
VGPU_API int ncclBcast(void* buffer, std::size_t count, DataType type, int root, Communicator* group, Handle stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, group, stream);
}
VGPU_API int ncclAllGather(const void* source, void* target, std::size_t count, DataType type, Communicator* group,
                           Handle stream) {
  const std::size_t bytes = count * size_of(type);
  observer::collective_queued({target, bytes * group->size()}, {source, bytes}, stream);
  group->collective(source, bytes, target, bytes * group->size(), is_floating(type), -1,
                    [&](const Payloads& parts) { return concatenate(parts, 0, bytes); });
  return kSuccess;
}
VGPU_API int ncclGather(const void* source, void* target, std::size_t count, DataType type, int root,
                        Communicator* group, Handle stream) {
  return ncclAllGather(source, group->rank() == root ? target : nullptr, count, type, group, stream);
}
VGPU_API int ncclAlltoAll(const void* source, void* target, std::size_t count, DataType type, Communicator* group,
                          Handle stream) {
  const std::size_t bytes = count * size_of(type), whole = bytes * group->size();
  observer::collective_queued({target, whole}, {source, whole}, stream);
  group->collective(source, whole, target, whole, is_floating(type), -1,
                    [&](const Payloads& parts) { return concatenate(parts, bytes * group->rank(), bytes); });
  return kSuccess;
}

// These take the same arguments, and then settings that change no result.
#define SAME_WITH_CONFIG(name) VGPU_API decltype(name) name##Config __attribute__((alias(#name)));  // NOLINT
SAME_WITH_CONFIG(ncclAllReduce)
SAME_WITH_CONFIG(ncclReduce)
SAME_WITH_CONFIG(ncclReduceScatter)
SAME_WITH_CONFIG(ncclBroadcast)
SAME_WITH_CONFIG(ncclAllGather)
SAME_WITH_CONFIG(ncclGather)
SAME_WITH_CONFIG(ncclAlltoAll)

VGPU_API int ncclSend(const void* source, std::size_t count, DataType type, int peer, Communicator* group,
                      Handle stream) {
  observer::collective_queued({}, {source, count * size_of(type)}, stream);
  group->send(source, count * size_of(type), is_floating(type), peer);
  return kSuccess;
}
VGPU_API int ncclGroupStart() {
  ++group_depth;
  return kSuccess;
}
VGPU_API int ncclGroupEnd() {
  if (--group_depth > 0) return kSuccess;
  for (const auto& receive : std::exchange(waiting_receives, {})) receive();
  return kSuccess;
}
VGPU_API int ncclRecv(void* target, std::size_t count, DataType type, int peer, Communicator* group, Handle stream) {
  observer::collective_queued({target, count * size_of(type)}, {}, stream);
  ncclGroupStart();
  waiting_receives.emplace_back([=] { group->receive(target, count * size_of(type), peer); });
  return ncclGroupEnd();
}

}  // namespace oomless::vgpu

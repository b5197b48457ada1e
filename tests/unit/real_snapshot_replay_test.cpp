// Recordings from real GPUs, replayed through the allocator model.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "allocator/caching_allocator.h"
#include "trace/snapshot/snapshot.h"

namespace oomless::allocator {
namespace {

class RealSnapshot : public testing::TestWithParam<const char*> {};

TEST_P(RealSnapshot, EveryBlockLandsWhereItDid) {
  const char* shared = std::getenv("OOMLESS_SHARED");
  const std::string file =
      std::string(shared ? shared : OOMLESS_SOURCE_DIR "/../shared") + "/data/snapshots/" + GetParam() + ".pickle.xz";
  if (!std::filesystem::exists(file)) GTEST_SKIP() << "needs ../shared";
  Input input = Input::open(file);
  const trace::Process process = trace::import_snapshot(input).processes.front();

  CachingAllocator allocator({}, kUnlimited);
  std::vector<CachingAllocator::Handle> handles(process.blocks.size());
  Bytes reserved = 0;
  ASSERT_FALSE(process.blocks.empty());
  for (const trace::Event& event : process.events) {
    if (event.kind == trace::Event::Kind::reserve) reserved = event.bytes;
    if (event.kind == trace::Event::Kind::free) allocator.free(handles[event.index]);
    if (event.kind != trace::Event::Kind::allocate) continue;
    // The driver chooses a segment's address; its first block starts there.
    const trace::Block& block = process.blocks[event.index];
    allocator.place_segment = [&](Bytes) { return static_cast<Bytes>(block.address); };
    handles[event.index] = allocator.allocate(block.requested, block.stream).value_or(0);
    ASSERT_EQ(allocator.reserved(), reserved) << "block " << event.index;
    ASSERT_EQ(allocator.address_of(handles[event.index]), block.address) << "block " << event.index;
  }
}

INSTANTIATE_TEST_SUITE_P(FromAnEmptyAllocator, RealSnapshot,
                         testing::Values("small_lm_train_fp32_torch26", "opt125m_zeroth_order_torch29",
                                         "cross_entropy_bf16_2026"));

}  // namespace
}  // namespace oomless::allocator

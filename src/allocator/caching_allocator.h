// A model of PyTorch's CUDA caching allocator on one card: the same blocks, in the same segments, in the same order.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "allocator/replay.h"

namespace oomless::allocator {

class CachingAllocator {
 public:
  using Handle = std::uint32_t;

  CachingAllocator(Settings settings, Bytes capacity);

  // Empty if the allocator would raise, after freeing its cache and retrying.
  std::optional<Handle> allocate(Bytes requested, std::int64_t stream);
  void free(Handle block);
  void empty_cache();
  void add_outside(Bytes bytes) { outside_ += bytes; }

  [[nodiscard]] Bytes allocated() const { return allocated_; }
  [[nodiscard]] Bytes reserved() const { return reserved_; }
  [[nodiscard]] Bytes outside() const { return outside_; }
  [[nodiscard]] Bytes address_of(Handle block) const { return blocks_[block].address; }

  // Where a new segment of that size goes. By default addresses rise, as on the virtual GPU.
  std::function<Bytes(Bytes)> place_segment;

 private:
  static constexpr Handle kNoBlock = UINT32_MAX;

  struct Block {
    Bytes address = 0, size = 0;
    std::int64_t stream = 0;
    Handle previous = kNoBlock, next = kNoBlock;
    bool small = false, in_use = false, mapped = true;
    std::int64_t freed_at = 0;  // in searches of its pool
  };
  struct Key {
    std::int64_t stream;
    Bytes size, address;
    Handle block;
    auto operator<=>(const Key&) const = default;
  };
  struct Pool {
    std::set<Key> free;
    std::set<Key> unmapped;  // by address: their `size` is 0
    std::int64_t searches = 0;
  };

  [[nodiscard]] Bytes rounded(Bytes requested) const;
  [[nodiscard]] Bytes segment_size(Bytes size) const;
  [[nodiscard]] bool has_room(Bytes bytes) const { return reserved_ + outside_ + bytes <= capacity_; }
  [[nodiscard]] bool is_whole_segment(Handle block) const;
  [[nodiscard]] Key key_of(Handle block) const;
  Pool& pool_of(Handle block) { return blocks_[block].small ? small_ : large_; }
  void put_in_pool(Handle block);
  void take_from_pool(Handle block);
  Handle new_block(const Block& block);
  Handle split_front(Handle block, Bytes size);
  void merge_neighbours(Handle block);

  Handle find_cached(Bytes size, std::int64_t stream);
  Handle grow(Bytes size, std::int64_t stream);
  void release(Handle block);
  bool release_oversize(Bytes size, std::int64_t stream);
  void collect_garbage();

  // Expandable segments.
  [[nodiscard]] Bytes page_size(bool small) const { return small ? 2 * kMiB : settings_.large_segment; }
  [[nodiscard]] Bytes expandable_size(Handle block) const;
  Handle expand(Bytes size, std::int64_t stream);
  Handle find_expandable(Bytes size, std::int64_t stream);
  Handle map(Handle block, Bytes size);
  void unmap(Handle block);

  Settings settings_;
  Bytes capacity_, allowed_;
  Bytes allocated_ = 0, reserved_ = 0, outside_ = 0, next_address_ = 0;
  std::vector<Block> blocks_;
  std::vector<Handle> spare_;
  std::set<Bytes> expandable_starts_;
  Pool small_, large_;
};

}  // namespace oomless::allocator

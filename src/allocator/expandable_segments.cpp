// With expandable_segments, a pool is one long range of addresses, whose pages are mapped as they are needed.
#include <algorithm>

#include "allocator/caching_allocator.h"

namespace oomless::allocator {
namespace {

constexpr Bytes kWidestSegment = Bytes{1} << 49;

}  // namespace

Bytes CachingAllocator::expandable_size(Handle block) const {
  const Handle next = blocks_[block].next;
  return blocks_[block].size + (next != kNoBlock && !blocks_[next].mapped ? blocks_[next].size : 0);
}

// The lowest run of free and unmapped blocks that is long enough, or a new segment.
CachingAllocator::Handle CachingAllocator::find_expandable(Bytes size, std::int64_t stream) {
  const bool small = size <= kMiB;
  const auto available = [&](Handle block) { return block != kNoBlock && !blocks_[block].in_use; };
  const Pool& pool = small ? small_ : large_;
  for (auto key = pool.unmapped.lower_bound({stream, 0, 0, 0}); key != pool.unmapped.end() && key->stream == stream;
       ++key) {
    const Handle first = available(blocks_[key->block].previous) ? blocks_[key->block].previous : key->block;
    Bytes bytes = 0;
    for (Handle block = first; bytes < size && available(block); block = blocks_[block].next)
      bytes += blocks_[block].size;
    if (bytes >= size) return first;
  }
  const Bytes page = page_size(small), span = std::min(capacity_, kWidestSegment) / 8 * 9;
  const Bytes bytes = (std::max(span, size) + page - 1) / page * page;
  if (next_address_ > kUnlimited) return kNoBlock;
  expandable_starts_.insert(next_address_);
  const Handle block = new_block({next_address_, bytes, stream, kNoBlock, kNoBlock, small, false, false});
  next_address_ += bytes;
  put_in_pool(block);
  return block;
}

// Maps the start of an unmapped block. Returns the free block that then holds it.
CachingAllocator::Handle CachingAllocator::map(Handle block, Bytes size) {
  const Bytes page = page_size(blocks_[block].small);
  const Bytes bytes = (std::min(size, blocks_[block].size) + page - 1) / page * page;
  if (!has_room(bytes)) return kNoBlock;
  reserved_ += bytes;
  take_from_pool(block);
  if (bytes < blocks_[block].size) put_in_pool(split_front(block, bytes));
  blocks_[block].mapped = true;
  merge_neighbours(block);
  put_in_pool(block);
  return block;
}

CachingAllocator::Handle CachingAllocator::expand(Bytes size, std::int64_t stream) {
  Handle block = find_expandable(size, stream);
  if (block != kNoBlock && !blocks_[block].mapped) block = map(block, size);
  while (block != kNoBlock && blocks_[block].size < size) block = map(blocks_[block].next, size - blocks_[block].size);
  if (block != kNoBlock) take_from_pool(block);
  return block;
}

// Gives back the whole pages of a free block.
void CachingAllocator::unmap(Handle block) {
  const Bytes page = page_size(blocks_[block].small), address = blocks_[block].address;
  const Bytes start = *std::prev(expandable_starts_.upper_bound(address));
  const Bytes first = start + (address - start + page - 1) / page * page;
  const Bytes last = start + (address + blocks_[block].size - start) / page * page;
  if (first >= last) return;
  take_from_pool(block);
  if (first > address) {
    const Handle front = block;
    block = split_front(front, first - address);
    put_in_pool(front);
  }
  if (last - first < blocks_[block].size) put_in_pool(split_front(block, last - first));
  reserved_ -= last - first;
  blocks_[block].mapped = false;
  merge_neighbours(block);
  put_in_pool(block);
}

}  // namespace oomless::allocator

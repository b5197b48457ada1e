#include "allocator/caching_allocator.h"

#include <algorithm>
#include <bit>

namespace oomless::allocator {
namespace {

constexpr Bytes kLeastBlock = 512, kLargestSmall = kMiB, kSmallSegment = 2 * kMiB, kOwnSegmentFrom = 10 * kMiB;

Bytes round_up(Bytes bytes, Bytes multiple) { return (bytes + multiple - 1) / multiple * multiple; }

}  // namespace

CachingAllocator::CachingAllocator(Settings settings, Bytes capacity)
    : settings_(std::move(settings)),
      capacity_(capacity),
      allowed_(settings_.memory_fraction < 1
                   ? static_cast<Bytes>(settings_.memory_fraction * static_cast<double>(capacity))
                   : kUnlimited) {}

Bytes CachingAllocator::rounded(Bytes requested) const {
  if (requested < kLeastBlock) return kLeastBlock;
  if (!settings_.roundup_divisions.empty()) {
    const auto size = static_cast<std::uint64_t>(requested);
    const int last = static_cast<int>(settings_.roundup_divisions.size()) - 1;
    const int divisions = settings_.roundup_divisions[std::clamp(static_cast<int>(std::bit_width(size)) - 21, 0, last)];
    if (divisions > 1 && requested > kLeastBlock * divisions) {
      return round_up(requested, static_cast<Bytes>(std::bit_floor(size)) / divisions);
    }
  }
  return round_up(requested, kLeastBlock);
}

Bytes CachingAllocator::segment_size(Bytes size) const {
  if (size <= kLargestSmall) return kSmallSegment;
  return size < kOwnSegmentFrom ? settings_.large_segment : round_up(size, 2 * kMiB);
}

bool CachingAllocator::is_whole_segment(Handle block) const {
  return !settings_.expandable_segments && blocks_[block].previous == kNoBlock && blocks_[block].next == kNoBlock;
}

CachingAllocator::Key CachingAllocator::key_of(Handle block) const {
  const Block& facts = blocks_[block];
  return {facts.stream, facts.mapped ? facts.size : 0, facts.address, block};
}

void CachingAllocator::put_in_pool(Handle block) {
  blocks_[block].freed_at = pool_of(block).searches;
  (blocks_[block].mapped ? pool_of(block).free : pool_of(block).unmapped).insert(key_of(block));
}

void CachingAllocator::take_from_pool(Handle block) {
  (blocks_[block].mapped ? pool_of(block).free : pool_of(block).unmapped).erase(key_of(block));
}

CachingAllocator::Handle CachingAllocator::new_block(const Block& block) {
  if (spare_.empty()) {
    blocks_.push_back(block);
    return static_cast<Handle>(blocks_.size() - 1);
  }
  const Handle handle = spare_.back();
  spare_.pop_back();
  blocks_[handle] = block;
  return handle;
}

// `block` keeps its first `size` bytes. Returns the rest; neither is in a pool.
CachingAllocator::Handle CachingAllocator::split_front(Handle block, Bytes size) {
  Block rest = blocks_[block];
  rest.address += size;
  rest.size -= size;
  rest.previous = block;
  const Handle handle = new_block(rest);
  if (rest.next != kNoBlock) blocks_[rest.next].previous = handle;
  blocks_[block].next = handle;
  blocks_[block].size = size;
  return handle;
}

// `block` is in no pool.
void CachingAllocator::merge_neighbours(Handle block) {
  Block& self = blocks_[block];
  for (const Handle other : {self.previous, self.next}) {
    if (other == kNoBlock || blocks_[other].in_use || blocks_[other].mapped != self.mapped) continue;
    take_from_pool(other);
    const Block& neighbour = blocks_[other];
    self.size += neighbour.size;
    if (other == self.previous) {
      self.address = neighbour.address;
      self.previous = neighbour.previous;
      if (self.previous != kNoBlock) blocks_[self.previous].next = block;
    } else {
      self.next = neighbour.next;
      if (self.next != kNoBlock) blocks_[self.next].previous = block;
    }
    spare_.push_back(other);
  }
}

CachingAllocator::Handle CachingAllocator::find_cached(Bytes size, std::int64_t stream) {
  Pool& pool = size <= kLargestSmall ? small_ : large_;
  ++pool.searches;
  auto best = pool.free.lower_bound({stream, size, 0, 0});
  if (best == pool.free.end() || best->stream != stream) return kNoBlock;
  // A block that can grow counts as larger, so that it is kept for last.
  for (auto next = std::next(best); settings_.expandable_segments && next != pool.free.end() &&
                                    next->stream == stream &&
                                    expandable_size(next->block) < expandable_size(best->block);) {
    best = next++;
  }
  const Bytes limit =
      size < settings_.max_split_size ? settings_.max_split_size : size + settings_.max_non_split_rounding;
  if (best->size >= limit) return kNoBlock;
  const Handle block = best->block;
  pool.free.erase(best);
  return block;
}

CachingAllocator::Handle CachingAllocator::grow(Bytes size, std::int64_t stream) {
  const Bytes bytes = segment_size(size);
  if (reserved_ + bytes > allowed_) return kNoBlock;
  if (settings_.expandable_segments) return expand(size, stream);
  if (!has_room(bytes)) return kNoBlock;
  reserved_ += bytes;
  const Bytes address = place_segment ? place_segment(bytes) : next_address_;
  next_address_ = (next_address_ + bytes) % kUnlimited;
  return new_block({address, bytes, stream, kNoBlock, kNoBlock, size <= kLargestSmall});
}

void CachingAllocator::release(Handle block) {
  take_from_pool(block);
  reserved_ -= blocks_[block].size;
  spare_.push_back(block);
}

// Under max_split_size_mb, blocks too large to split are given back before the whole cache is.
bool CachingAllocator::release_oversize(Bytes size, std::int64_t stream) {
  if (settings_.max_split_size == kUnlimited || settings_.expandable_segments || size <= kLargestSmall) return false;
  const Bytes wanted = std::max(size, settings_.max_split_size);
  Bytes released = 0;
  while (released < wanted) {
    auto found = large_.free.lower_bound({stream, wanted, 0, 0});
    if (found == large_.free.end() || found->stream != stream) {
      if (found == large_.free.begin()) break;
      --found;
    }
    if (found->stream != stream || found->size < settings_.max_split_size || !is_whole_segment(found->block)) break;
    released += found->size;
    release(found->block);
  }
  return released >= wanted;
}

// Frees the segments that have waited longest, down to the threshold.
void CachingAllocator::collect_garbage() {
  const auto threshold = static_cast<Bytes>(settings_.garbage_collection_threshold * static_cast<double>(allowed_));
  const auto age = [&](Handle block) { return large_.searches - blocks_[block].freed_at; };
  for (bool freed_any = true; freed_any && reserved_ > threshold;) {
    std::vector<Handle> candidates;
    double total_age = 0;
    for (const Key& key : large_.free) {
      if (!is_whole_segment(key.block)) continue;
      candidates.push_back(key.block);
      total_age += static_cast<double>(age(key.block));
    }
    const auto old_enough = [&](Handle block) {
      return static_cast<double>(age(block)) >= total_age / static_cast<double>(candidates.size());
    };
    freed_any = false;
    for (const Handle block : candidates) {
      if (!old_enough(block)) continue;
      release(block);
      freed_any = true;
    }
  }
}

std::optional<CachingAllocator::Handle> CachingAllocator::allocate(Bytes requested, std::int64_t stream) {
  const Bytes size = rounded(requested);
  Handle block = find_cached(size, stream);
  if (block == kNoBlock) {
    if (settings_.garbage_collection_threshold > 0 && allowed_ < kUnlimited) collect_garbage();
    block = grow(size, stream);
  }
  if (block == kNoBlock && release_oversize(size, stream)) block = grow(size, stream);
  if (block == kNoBlock) {
    empty_cache();
    block = grow(size, stream);
  }
  if (block == kNoBlock) return std::nullopt;

  const Bytes rest = blocks_[block].size - size;
  const bool split = blocks_[block].small || settings_.expandable_segments
                         ? rest >= kLeastBlock
                         : size < settings_.max_split_size && rest > kLargestSmall;
  if (split) put_in_pool(split_front(block, size));
  blocks_[block].in_use = true;
  allocated_ += blocks_[block].size;
  return block;
}

void CachingAllocator::free(Handle block) {
  blocks_[block].in_use = false;
  allocated_ -= blocks_[block].size;
  merge_neighbours(block);
  put_in_pool(block);
}

void CachingAllocator::empty_cache() {
  for (const Pool* pool : {&large_, &small_}) {
    for (const Key& key : std::vector(pool->free.begin(), pool->free.end())) {
      if (settings_.expandable_segments) {
        unmap(key.block);
      } else if (is_whole_segment(key.block)) {
        release(key.block);
      }
    }
  }
}

}  // namespace oomless::allocator

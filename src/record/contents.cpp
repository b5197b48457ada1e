#include "record/contents.h"

namespace oomless::record {

void Contents::split_at(Address address) {
  auto next = ranges_.lower_bound(address);
  if (next == ranges_.begin()) return;
  Range& before = std::prev(next)->second;
  if (before.end <= address) return;
  ranges_.emplace_hint(next, address, before);
  before.end = address;
}

void Contents::join_at(Address address) {
  const auto after = ranges_.find(address);
  if (after == ranges_.end() || after == ranges_.begin()) return;
  Range& before = std::prev(after)->second;
  if (before.end != address || before.content != after->second.content) return;
  before.end = after->second.end;
  ranges_.erase(after);
}

void Contents::set(Address begin, std::size_t bytes, const Content& content) {
  if (!bytes || (ranges_.empty() && content == unmarked_)) return;
  const Address end = begin + bytes;
  split_at(begin);
  split_at(end);
  const auto next = ranges_.erase(ranges_.lower_bound(begin), ranges_.lower_bound(end));
  if (content == unmarked_) return;
  ranges_.emplace_hint(next, begin, Range{end, content});
  join_at(end);
  join_at(begin);
}

}  // namespace oomless::record

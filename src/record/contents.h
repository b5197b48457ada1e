// Which bytes hold true values, by address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "vgpu/observer.h"

namespace oomless::record {

using vgpu::observer::Truth;
using Address = std::uintptr_t;

struct Content {
  Truth truth = Truth::unknown;
  // If not 0, the range stands for `pattern`, of this many bytes, repeated; memory does not hold it yet.
  std::uint8_t width = 0;
  std::uint64_t pattern = 0;

  bool operator==(const Content&) const = default;
};

class Contents {
 public:
  explicit Contents(Truth unmarked) : unmarked_{unmarked} {}

  void set(Address begin, std::size_t bytes, const Content& content);

  // Calls `action(begin, bytes, content)` for each part of the range, in order.
  template <class Action>
  void visit(Address begin, std::size_t bytes, Action action) const {
    const Address end = begin + bytes;
    auto range = ranges_.upper_bound(begin);
    if (range != ranges_.begin() && std::prev(range)->second.end > begin) --range;
    for (; range != ranges_.end() && range->first < end; ++range) {
      if (range->first > begin) action(begin, range->first - begin, unmarked_);
      begin = std::max(begin, range->first);
      const Address stop = std::min(end, range->second.end);
      action(begin, stop - begin, range->second.content);
      begin = stop;
    }
    if (begin < end) action(begin, end - begin, unmarked_);
  }

 private:
  struct Range {
    Address end;
    Content content;
  };

  void split_at(Address address);
  void join_at(Address address);

  Content unmarked_;
  std::map<Address, Range> ranges_;
};

}  // namespace oomless::record

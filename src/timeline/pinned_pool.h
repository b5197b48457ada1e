// PyTorch's allocator of pinned memory, which hands a buffer out again only once its copies are complete.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <set>

#include "trace/trace.h"

namespace oomless::timeline {

class PinnedPool {
 public:
  void copied(Bytes address, double end) { busy_until_[address] = std::max(busy_until_[address], end); }

  // The dry run has reused this buffer.
  void hand_out(const trace::Operand& buffer, double now) {
    const auto last_copy = busy_until_.extract(buffer.offset);
    if (!last_copy || last_copy.mapped() <= now) return;
    const auto size = static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(buffer.bytes)));
    std::multiset<double>& spare = spare_[size];
    if (!spare.empty() && *spare.begin() <= now) {
      spare.erase(spare.begin());
    } else {
      added_ = std::min(added_ + size, Bytes{1} << 48);
    }
    spare.insert(last_copy.mapped());
  }

  [[nodiscard]] Bytes added() const { return added_; }

 private:
  std::map<Bytes, double> busy_until_;            // by address
  std::map<Bytes, std::multiset<double>> spare_;  // by size: when each becomes free
  Bytes added_ = 0;
};

}  // namespace oomless::timeline

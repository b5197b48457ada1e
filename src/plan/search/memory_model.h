// What a recorded run would allocate, and cost, under a set of effects. Switching one effect touches only the blocks
// that it concerns, so the search can try thousands.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "allocator/replay.h"
#include "plan/search/profile.h"
#include "plan/search/survey.h"
#include "plan/search/upload_lane.h"

namespace oomless::plan {

class MemoryModel {
 public:
  explicit MemoryModel(const Survey& survey);

  // The effect must outlive the model. It starts switched off.
  std::size_t add(const Effect& effect);
  void set(std::size_t effect, bool on);

  Profile& profile() { return profile_; }
  [[nodiscard]] Work added() const { return {added_.flops, added_.seconds + lane_->stall()}; }
  [[nodiscard]] Bytes host_bytes() const;
  [[nodiscard]] Bytes host_bytes_in_saves() const { return lasting_host_bytes_ - idle_host_bytes_; }
  [[nodiscard]] std::vector<allocator::Request> requests() const;
  // How many blocks and operators `set` has gone through so far.
  [[nodiscard]] std::size_t effort() const { return effort_; }

 private:
  // One span of one effect.
  struct Region {
    Span span;
    const Recomputation* recomputation = nullptr;  // one of these two is set
    const Offload* offload = nullptr;
    Id repeated_at = kNone, repeated_end_op = 0;
    int weight = 1;                          // passes that it stands for
    Interval transient;                      // of the replay
    Bytes hidden_bytes = 0, bare_bytes = 0;  // offloaded: moved behind computation, and too large for that

    [[nodiscard]] bool recomputes() const { return recomputation != nullptr; }
    [[nodiscard]] bool contains(Id op) const { return span.first_op <= op && op < span.end_op; }
  };
  struct Entry {
    const Effect* effect = nullptr;
    Id first_region = 0, end_region = 0;
    // Those of the effect that lie in stretches that count.
    std::vector<const Resize*> resized;
    std::vector<const Absence*> absent;
    std::vector<Interval> extra;
    std::vector<const Upload*> uploads;
  };
  struct Edits {
    std::vector<Bytes> sizes;
    std::vector<const Absence*> absences;
    std::vector<Id> keepers;  // regions that have it as an input
    std::vector<Id> readers;  // regions that have it as a weight
  };
  // One existence of a block: the original if `region` is kNone, else made again or fetched for that region.
  struct Copy {
    Id region = kNone;
    Interval interval;
  };

  [[nodiscard]] Region recomputed_region(const Recomputation& recomputation) const;
  [[nodiscard]] Region offloaded_region(const Offload& offload) const;
  [[nodiscard]] std::vector<Id> blocks_touched(const Entry& entry) const;
  void switch_region(Id region, bool on);
  void switch_edits(const Entry& entry, bool on);
  void count_blocks(const std::vector<Id>& blocks, int sign);
  void count_offload(Region& region, const Interval& interval, int sign);
  [[nodiscard]] double stall(const Region& region) const;
  void refresh_transients(const std::vector<Id>& blocks);
  [[nodiscard]] bool provides(Id region, Id block) const;
  [[nodiscard]] Bytes transient_bytes(Id region) const;

  [[nodiscard]] Bytes size_of(Id block) const;
  // The result is valid until the next call.
  const std::vector<Copy>& copies_of(Id block) const;
  [[nodiscard]] Id end_of_call(const Region& region, Id op) const;
  void place(Id block, Hold hold, Id keeper) const;

  const Survey& survey_;
  Profile profile_;
  std::optional<UploadLane> lane_;
  std::vector<Entry> entries_;
  std::vector<bool> entry_on_, region_on_;
  std::vector<bool> counts_;  // by block: whether it lives in a stretch that counts
  std::vector<Region> regions_;
  std::vector<std::vector<Id>> covering_;  // by operator: the regions that are on, innermost first
  std::vector<Edits> edits_;               // by block
  std::vector<Bytes> offloaded_;           // by stretch
  std::map<Interval, Bytes> pools_;        // the sum of the shares, by their ends and cap
  bool autocast_cache_ = true;
  std::size_t effort_ = 0;
  Work added_;
  Bytes lasting_host_bytes_ = 0, idle_host_bytes_ = 0;
  mutable std::vector<Copy> copies_;
};

}  // namespace oomless::plan

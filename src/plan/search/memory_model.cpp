#include "plan/search/memory_model.h"

#include <algorithm>
#include <tuple>

namespace oomless::plan {
namespace {

template <typename Value>
void switch_member(std::vector<Value>& values, Value value, bool on) {
  if (on) {
    values.push_back(value);
  } else {
    values.erase(std::ranges::find(values, value));
  }
}

void sort_unique(std::vector<Id>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

}  // namespace

MemoryModel::MemoryModel(const Survey& survey)
    : survey_(survey),
      profile_(survey.process.events),
      covering_(survey.ops.size()),
      edits_(survey.blocks.size()),
      offloaded_(profile_.stretch_count()) {
  for (Id block = 0; block < survey.blocks.size(); ++block) {
    for (const Copy& copy : copies_of(block)) profile_.add(copy.interval, 1);
  }
  profile_.keep_worst_of_each_kind(survey.process.events);
  lane_.emplace(survey, profile_);
  for (Id block = 0; block < survey.blocks.size(); ++block) {
    const BlockFacts& facts = survey.blocks[block];
    counts_.push_back(facts.bytes > 0 && profile_.counts(survey.process.blocks[block].allocated, facts.freed));
  }
}

std::size_t MemoryModel::add(const Effect& effect) {
  const auto first = static_cast<Id>(regions_.size());
  const auto keep = [&](const Region& region) {
    if (region.repeated_at == kNone || !profile_.counts(survey_.ops[region.span.first_op].begin, region.repeated_at))
      return;
    regions_.push_back(region);
    regions_.back().weight = profile_.weight(profile_.stretch_of(region.repeated_at));
  };
  for (const Recomputation& recomputation : effect.recomputed) keep(recomputed_region(recomputation));
  for (const Offload& offload : effect.offloaded) keep(offloaded_region(offload));
  region_on_.resize(regions_.size());
  Entry& entry = entries_.emplace_back(Entry{&effect, first, static_cast<Id>(regions_.size())});
  for (const Resize& resize : effect.resized) {
    if (counts_[resize.block]) entry.resized.push_back(&resize);
  }
  for (const Absence& absence : effect.absent) {
    if (counts_[absence.block]) entry.absent.push_back(&absence);
  }
  for (const Extra& extra : effect.extra) {
    if (profile_.counts(extra.from, extra.until)) entry.extra.push_back({extra.from, extra.until, extra.bytes});
  }
  for (const Upload& upload : effect.uploads) {
    if (profile_.counts(upload.event, upload.event)) entry.uploads.push_back(&upload);
  }
  entry_on_.push_back(false);
  return entries_.size() - 1;
}

// A replay ends with the last saved tensor. An operator saves its inputs before it runs.
MemoryModel::Region MemoryModel::recomputed_region(const Recomputation& recomputation) const {
  Region region{.span = recomputation.span, .recomputation = &recomputation};
  for (Id op = region.span.first_op; op < region.span.end_op; ++op) {
    const OpFacts& facts = survey_.ops[op];
    if (facts.backward_begin == kNone || (facts.held.empty() && survey_.process.ops[op].saved.empty())) continue;
    region.repeated_at = std::min(region.repeated_at, facts.backward_begin);
    const auto is_own = [&](Id block) { return survey_.process.blocks[block].op == op; };
    region.repeated_end_op = std::ranges::any_of(facts.held, is_own) ? op + 1 : op;
  }
  region.transient = {region.repeated_at, region.repeated_at, 0};
  return region;
}

MemoryModel::Region MemoryModel::offloaded_region(const Offload& offload) const {
  const Span span = offload.span;
  Region region{.span = span, .offload = &offload};
  for (Id op = span.first_op; op < span.end_op; ++op) {
    if (!survey_.ops[op].held.empty())
      region.repeated_at = std::min(region.repeated_at, survey_.ops[op].backward_begin);
  }
  return region;
}

std::vector<Id> MemoryModel::blocks_touched(const Entry& entry) const {
  std::vector<Id> blocks;
  const auto add_all = [&](const std::vector<Id>& more) { blocks.insert(blocks.end(), more.begin(), more.end()); };
  for (Id index = entry.first_region; index < entry.end_region; ++index) {
    const Region& region = regions_[index];
    if (region.recomputes()) {
      add_all(region.recomputation->inputs);
      add_all(region.recomputation->weights);
    }
    for (Id op = region.span.first_op; op < region.span.end_op; ++op) {
      add_all(survey_.ops[op].held);
      for (const Id other : covering_[op]) {
        if (regions_[other].recomputes() && regions_[other].span.first_op == op)
          add_all(regions_[other].recomputation->inputs);
      }
    }
  }
  for (const Resize* resize : entry.resized) blocks.push_back(resize->block);
  for (const Absence* absence : entry.absent) blocks.push_back(absence->block);
  for (Id block = 0; entry.effect->ends_autocast_cache && block < survey_.blocks.size(); ++block) {
    if (survey_.blocks[block].cached_cast) blocks.push_back(block);
  }
  std::erase_if(blocks, [&](Id block) { return !counts_[block]; });
  sort_unique(blocks);
  return blocks;
}

void MemoryModel::set(std::size_t effect, bool on) {
  if (entry_on_[effect] == on) return;
  entry_on_[effect] = on;
  const Entry& entry = entries_[effect];
  const std::vector<Id> blocks = blocks_touched(entry);
  count_blocks(blocks, -1);
  for (Id region = entry.first_region; region < entry.end_region; ++region) switch_region(region, on);
  switch_edits(entry, on);
  effort_ += blocks.size() + entry.extra.size();
  count_blocks(blocks, 1);
  refresh_transients(blocks);
}

void MemoryModel::switch_region(Id index, bool on) {
  Region& region = regions_[index];
  region_on_[index] = on;
  effort_ += region.span.end_op - region.span.first_op;
  const auto outwardness = [&](Id other) {
    const Span span = regions_[other].span;
    return std::tuple(span.end_op - span.first_op, !regions_[other].recomputes(), other);
  };
  for (Id op = region.span.first_op; op < region.span.end_op; ++op) {
    switch_member(covering_[op], index, on);
    if (on && covering_[op].size() > 1) std::ranges::sort(covering_[op], {}, outwardness);
  }
  if (!region.recomputes()) return;
  for (const Id input : region.recomputation->inputs) switch_member(edits_[input].keepers, index, on);
  for (const Id weight : region.recomputation->weights) switch_member(edits_[weight].readers, index, on);
  const Work work = survey_.work({region.span.first_op, std::max(region.repeated_end_op, region.span.first_op)});
  const int sign = on ? 1 : -1;
  added_ = {added_.flops + sign * region.weight * work.flops, added_.seconds + sign * region.weight * work.seconds};
  lane_->add_computing(region.repeated_at, sign * work.seconds);
  if (on) region.transient.bytes = transient_bytes(index);
  profile_.add(region.transient, sign);
}

void MemoryModel::switch_edits(const Entry& entry, bool on) {
  const Effect& effect = *entry.effect;
  const int sign = on ? 1 : -1;
  for (const Resize* resize : entry.resized) switch_member(edits_[resize->block].sizes, resize->bytes, on);
  for (const Absence* absence : entry.absent) switch_member(edits_[absence->block].absences, absence, on);
  for (const Interval& extra : entry.extra) profile_.add(extra, sign);
  for (const auto& [extra, cap] : effect.shares) {
    Bytes& wanted = pools_[{extra.from, extra.until, cap}];
    const Bytes before = std::min(wanted, cap);
    wanted += sign * extra.bytes;
    profile_.add({extra.from, extra.until, std::min(wanted, cap) - before}, 1);
  }
  for (const Upload* upload : entry.uploads) lane_->add_uploading(upload->event, sign * upload->seconds);
  if (effect.ends_autocast_cache) autocast_cache_ = !on;
  added_.seconds += sign * effect.seconds;
  lasting_host_bytes_ += sign * effect.host_bytes;
  idle_host_bytes_ += sign * effect.idle_host_bytes;
}

void MemoryModel::count_blocks(const std::vector<Id>& blocks, int sign) {
  for (const Id block : blocks) {
    if (!edits_[block].absences.empty()) {
      const double fetching = transfer_seconds(survey_.blocks[block].bytes, survey_.subject.card);
      for (const Id reader : edits_[block].readers) lane_->add_uploading(regions_[reader].repeated_at, sign * fetching);
    }
    for (const Copy& copy : copies_of(block)) {
      profile_.add(copy.interval, sign);
      if (copy.region != kNone && !regions_[copy.region].recomputes()) {
        count_offload(regions_[copy.region], copy.interval, sign);
      }
    }
  }
}

void MemoryModel::count_offload(Region& region, const Interval& interval, int sign) {
  added_.seconds -= region.weight * stall(region);
  const bool hidden = interval.bytes <= region.offload->window;
  (hidden ? region.hidden_bytes : region.bare_bytes) += sign * interval.bytes;
  added_.seconds += region.weight * stall(region);
  if (hidden) lane_->add_uploading(interval.from, sign * transfer_seconds(interval.bytes, survey_.subject.card));
  const Bytes pinned = interval.bytes + interval.bytes / 32;  // with the gaps of residency/host_pool.py
  offloaded_[profile_.stretch_of(region.repeated_at)] += sign * pinned;
}

// Copies out hide behind the region's forward pass. The lane prices those that come back.
double MemoryModel::stall(const Region& region) const {
  const Card& card = survey_.subject.card;
  const double hidden = transfer_seconds(region.hidden_bytes, card);
  return stall_seconds(hidden, survey_.work(region.span).seconds) + kHiddenTransferCost * hidden +
         2 * transfer_seconds(region.bare_bytes, card);
}

void MemoryModel::refresh_transients(const std::vector<Id>& blocks) {
  std::vector<Id> stale;
  for (const Id block : blocks) {
    const Id maker = survey_.process.blocks[block].op;
    if (maker != kNone) stale.insert(stale.end(), covering_[maker].begin(), covering_[maker].end());
  }
  sort_unique(stale);
  for (const Id index : stale) {
    Region& region = regions_[index];
    if (!region.recomputes()) continue;
    effort_ += region.span.end_op - region.span.first_op;
    profile_.add(region.transient, -1);
    region.transient.bytes = transient_bytes(index);
    profile_.add(region.transient, 1);
  }
}

bool MemoryModel::provides(Id region, Id block) const {
  if (survey_.blocks[block].holds.empty() && edits_[block].keepers.empty()) return false;
  const std::vector<Copy>& copies = copies_of(block);
  return std::ranges::find(copies, region, &Copy::region) != copies.end();
}

// How far the replay rises above what it leaves behind.
Bytes MemoryModel::transient_bytes(Id index) const {
  const Region& region = regions_[index];
  std::vector<std::pair<Id, Bytes>> passing;  // a heap of releases, earliest first
  Bytes level = 0, highest = 0, left = 0;
  for (Id op = region.span.first_op; op < region.repeated_end_op; ++op) {
    while (!passing.empty() && passing.front().first < survey_.ops[op].begin) {
      level -= passing.front().second;
      std::ranges::pop_heap(passing, std::greater());
      passing.pop_back();
    }
    for (const Id block : survey_.ops[op].made) {
      const Bytes bytes = size_of(block);
      level += bytes;
      if (provides(index, block)) {
        left += bytes;
      } else {
        const std::vector<Id>& users = survey_.blocks[block].users;
        const auto later = std::ranges::lower_bound(users, region.repeated_end_op);
        passing.emplace_back(survey_.ops[later == users.begin() ? op : *std::prev(later)].end, bytes);
        std::ranges::push_heap(passing, std::greater());
      }
    }
    highest = std::max(highest, level);
  }
  return std::max<Bytes>(highest - left, 0);
}

Bytes MemoryModel::size_of(Id block) const {
  const std::vector<Bytes>& sizes = edits_[block].sizes;
  const Bytes recorded = survey_.blocks[block].bytes;
  return sizes.empty() || recorded == 0 ? recorded : std::ranges::min(sizes);
}

const std::vector<MemoryModel::Copy>& MemoryModel::copies_of(Id block) const {
  copies_.clear();
  const BlockFacts& facts = survey_.blocks[block];
  const Bytes bytes = size_of(block);
  if (bytes == 0) return copies_;
  const Id released = autocast_cache_ ? facts.released : facts.released_uncached;
  copies_.push_back({kNone, {survey_.process.blocks[block].allocated, released, bytes}});
  for (const Hold& hold : facts.holds) place(block, hold, kNone);
  for (const Id keeper : edits_[block].keepers) {
    const Region& region = regions_[keeper];
    place(block, {.op = region.span.first_op, .needed = region.repeated_at, .done = region.repeated_at}, keeper);
  }
  for (const Absence* absence : edits_[block].absences) {
    for (std::size_t index = 0, count = copies_.size(); index < count; ++index) {
      const Interval whole = copies_[index].interval;
      if (copies_[index].region != kNone || absence->from >= whole.until || absence->until <= whole.from) continue;
      copies_[index].interval.until = std::max(absence->from, whole.from);
      if (absence->from < whole.from) copies_[index].interval.bytes = 0;  // it never returns from an earlier absence
      if (absence->until <= whole.until) copies_.push_back({kNone, {absence->until, whole.until, bytes}});
    }
  }
  return copies_;
}

// A call drops what it has saved only when it ends.
Id MemoryModel::end_of_call(const Region& region, Id op) const {
  const std::vector<Id>& ends = region.recomputation->call_ends;
  const auto end = std::ranges::upper_bound(ends, op);
  return survey_.ops[(end == ends.end() ? region.span.end_op : *end) - 1].end;
}

// Follows a hold outwards through the regions around it, to the one that has to provide the block.
void MemoryModel::place(Id block, Hold hold, Id keeper) const {
  const Id maker = survey_.process.blocks[block].op;
  const Bytes bytes = copies_[0].interval.bytes;
  const std::vector<Id>& around = covering_[hold.op];
  Id provider = kNone;
  for (auto next = keeper == kNone ? around.begin() : std::ranges::find(around, keeper) + 1; next != around.end();
       ++next) {
    const Region& region = regions_[*next];
    if (!region.recomputes()) {
      if (provider == kNone && bytes >= region.offload->smallest) provider = *next;
      continue;
    }
    if (std::ranges::find(region.recomputation->parked, block) != region.recomputation->parked.end()) return;
    hold.needed = region.repeated_at;
    provider = region.contains(maker) ? *next : kNone;
    if (provider == kNone) continue;
    copies_[0].interval.until = std::max(copies_[0].interval.until, end_of_call(region, hold.op));
    break;
  }
  const auto is_offloaded = [&](Id region) { return region != kNone && !regions_[region].recomputes(); };
  for (Copy& copy : copies_) {
    if (copy.region != provider && !(is_offloaded(copy.region) && is_offloaded(provider))) continue;
    copy.interval = {std::min(copy.interval.from, hold.needed), std::max(copy.interval.until, hold.done), bytes};
    return;
  }
  copies_.push_back({provider, {hold.needed, std::max(hold.needed, hold.done), bytes}});
}

Bytes MemoryModel::host_bytes() const { return lasting_host_bytes_ + std::ranges::max(offloaded_); }

std::vector<allocator::Request> MemoryModel::requests() const {
  using Kind = allocator::Request::Kind;
  std::vector<allocator::Request> result;
  const auto add_interval = [&](const Interval& interval) {
    if (interval.bytes == 0 || !profile_.counts(interval.from, interval.until)) return;
    const auto id = static_cast<Id>(result.size() / 2);
    result.push_back({.kind = Kind::allocate, .id = id, .bytes = interval.bytes, .event = interval.from});
    result.push_back({.kind = Kind::free, .id = id, .bytes = interval.bytes, .event = interval.until});
  };
  for (Id block = 0; block < survey_.blocks.size(); ++block) {
    if (!counts_[block]) continue;
    for (const Copy& copy : copies_of(block)) add_interval(copy.interval);
  }
  for (Id region = 0; region < regions_.size(); ++region) {
    if (region_on_[region]) add_interval(regions_[region].transient);
  }
  for (std::size_t entry = 0; entry < entries_.size(); ++entry) {
    if (!entry_on_[entry]) continue;
    std::ranges::for_each(entries_[entry].extra, add_interval);
  }
  for (const auto& [pool, wanted] : pools_) add_interval({pool.from, pool.until, std::min(wanted, pool.bytes)});
  std::ranges::stable_sort(result, {}, [](const allocator::Request& request) {
    return std::pair(request.event, request.kind == Kind::free);
  });
  return result;
}

}  // namespace oomless::plan

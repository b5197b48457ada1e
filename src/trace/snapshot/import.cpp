#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory_resource>
#include <unordered_map>

#include "base/error.h"
#include "trace/snapshot/pickle.h"
#include "trace/snapshot/roles.h"
#include "trace/snapshot/snapshot.h"
#include "trace/snapshot/stacks.h"

namespace oomless::trace {
namespace {

using Value = Pickle::Value;
constexpr std::int64_t kMaxDevices = 256;
constexpr Bytes kMaxSize = Bytes{1} << 50, kMaxSum = Bytes{1} << 60;

// One entry of a device's history, or one block of its final state.
struct Record {
  enum class Action : std::uint8_t { allocate, free, reserve, release, failure, other };
  std::uint64_t address = 0;
  Bytes size = 0;
  std::int64_t stream = 0;
  Value frames;
  Action action = Action::other;
};

struct DeviceHistory {
  std::vector<Record> earlier;  // blocks that are older than the history
  std::vector<Record> records;
  std::vector<std::uint32_t> subjects;  // for each free: the number of its block, counted from `earlier`'s first
  Bytes reserved = 0;                   // at the start
};

class Importer {
 public:
  Importer(const Pickle& pickle, const std::string& name, Process& process)
      : pickle_(pickle), name_(name), process_(process), stacks_(pickle, process), budget_(pickle.file_size()) {}

  void run() {
    const Value root = pickle_.root();
    const Value segments = root.type() == Pickle::Type::list ? root : pickle_.get(root, "segments");
    const Value histories = pickle_.get(root, "device_traces");
    if (segments.type() != Pickle::Type::list) refuse("it has no 'segments'");
    process_.allocator_settings =
        pickle_.text(pickle_.get(pickle_.get(root, "allocator_settings"), "PYTORCH_CUDA_ALLOC_CONF"));

    for (const Value segment : counted(segments)) read_segment(segment);
    int device = 0;
    for (const Value history : counted(histories)) read_history(history, device_numbered(device++));

    for (auto& [index, history] : devices_) find_earlier_blocks(history);
    std::map<int, std::vector<Id>> blocks;
    for (const auto& [index, history] : devices_) blocks[index] = add_earlier(index, history);
    const std::size_t earlier = process_.blocks.size();
    for (const auto& [index, history] : devices_) add_history(index, history, blocks[index]);
    infer_roles(process_, earlier);
  }

 private:
  [[noreturn]] void refuse(std::string_view why) const {
    throw UserError(fmt::format("{} is a pickle, but not a PyTorch memory snapshot: {}.", name_, why));
  }

  // References let a small file name one long list many times over.
  std::span<const Value> counted(Value list) {
    const std::span<const Value> items = pickle_.items(list);
    if (items.size() > budget_) refuse("it lists more entries than it has bytes");
    budget_ -= items.size();
    return items;
  }

  Bytes size_of(Value value) {
    const Bytes size = pickle_.integer(value);
    sum_ += std::clamp<Bytes>(size, 0, kMaxSize);
    if (size < 0 || size > kMaxSize || sum_ > kMaxSum) refuse("its sizes are impossible");
    return size;
  }

  DeviceHistory& device_numbered(std::int64_t index) {
    if (index < 0 || index >= kMaxDevices) refuse(fmt::format("it names GPU {}", index));
    return devices_[static_cast<int>(index)];
  }

  // Leaves the final state in `earlier` and `reserved`; the history's effect is taken off later.
  void read_segment(Value segment) {
    const Value total = pickle_.get(segment, "total_size");
    if (total.type() == Pickle::Type::none) refuse("a segment has no 'total_size'");
    DeviceHistory& device = device_numbered(pickle_.integer(pickle_.get(segment, "device")));
    device.reserved += size_of(total);
    std::uint64_t address = pickle_.integer(pickle_.get(segment, "address"));
    const std::int64_t stream = pickle_.integer(pickle_.get(segment, stream_));
    for (const Value block : counted(pickle_.get(segment, "blocks"))) {
      const Bytes size = size_of(pickle_.get(block, size_));
      if (const Value own = pickle_.get(block, "address"); own != Value()) address = pickle_.integer(own);
      if (pickle_.text(pickle_.get(block, "state")) == "active_allocated") {
        // Before PyTorch 2.1 the stack and the requested size are in 'history'.
        const std::span<const Value> history = pickle_.items(pickle_.get(block, "history"));
        const Value origin = history.empty() ? block : history[0];
        Value requested = pickle_.get(block, "requested_size");
        if (requested == Value()) requested = pickle_.get(origin, "real_size");
        device.earlier.push_back(
            {address, requested == Value() ? size : size_of(requested), stream, pickle_.get(origin, frames_)});
      }
      address += size;
    }
  }

  void read_history(Value history, DeviceHistory& device) {
    using enum Record::Action;
    const std::array<std::pair<Value, Record::Action>, 8> actions{{{pickle_.word("alloc"), allocate},
                                                                   {pickle_.word("free_requested"), free},
                                                                   {pickle_.word("free"), free},
                                                                   {pickle_.word("segment_alloc"), reserve},
                                                                   {pickle_.word("segment_map"), reserve},
                                                                   {pickle_.word("segment_free"), release},
                                                                   {pickle_.word("segment_unmap"), release},
                                                                   {pickle_.word("oom"), failure}}};
    const std::span<const Value> entries = counted(history);
    device.records.reserve(entries.size());
    for (const Value entry : entries) {
      const Value name = pickle_.get(entry, action_);
      if (name.type() != Pickle::Type::text) refuse("an event has no 'action'");
      const auto action = std::find_if(actions.begin(), actions.end(), [&](auto known) { return known.first == name; });
      if (action == actions.end()) continue;
      const Bytes size = size_of(pickle_.get(entry, size_));
      const Value address = pickle_.get(entry, address_);
      device.records.push_back({static_cast<std::uint64_t>(pickle_.integer(address)), size,
                                pickle_.integer(pickle_.get(entry, stream_)), pickle_.get(entry, frames_),
                                action->second});
      if (action->second == reserve) device.reserved -= size;
      if (action->second == release) device.reserved += size;
    }
  }

  // Older than the history is what it frees without having allocated it, and what is left without its doing.
  static void find_earlier_blocks(DeviceHistory& device) {
    constexpr std::uint32_t kInHistory = 1U << 31;
    std::pmr::unsynchronized_pool_resource pool;
    std::pmr::unordered_map<std::uint64_t, std::uint32_t> live(&pool);
    std::vector<Record> earlier;
    std::uint32_t allocations = 0;
    for (const Record& record : device.records) {
      if (record.action == Record::Action::allocate) live[record.address] = kInHistory | allocations++;
      if (record.action != Record::Action::free) continue;
      if (const auto found = live.find(record.address); found != live.end()) {
        device.subjects.push_back(found->second);
        live.erase(found);
      } else {
        device.subjects.push_back(earlier.size());
        earlier.push_back({record.address, record.size, record.stream});  // its stack is that of the free
      }
    }
    for (const Record& block : device.earlier) {
      if (!live.contains(block.address)) earlier.push_back(block);
    }
    device.earlier = std::move(earlier);
    for (std::uint32_t& subject : device.subjects) {
      if (subject & kInHistory) subject = subject - kInHistory + device.earlier.size();
    }
  }

  Id add_event(Event::Kind kind, int device, Id index = kNone, Bytes bytes = 0) {
    process_.events.push_back({kind, phase_, static_cast<std::int16_t>(device), step_, index, bytes});
    return process_.events.size() - 1;
  }

  Id add_block(int device, const Record& record, const Stack& stack) {
    const Id id = process_.blocks.size();
    process_.blocks.push_back({.device = device,
                               .address = record.address,
                               .stream = record.stream,
                               .requested = record.size,
                               .size = record.size,
                               .allocated = add_event(Event::Kind::allocate, device, id, record.size),
                               .frame = stack.frame,
                               .role = stack.role.value_or(Role::other)});
    return id;
  }

  std::vector<Id> add_earlier(int device, const DeviceHistory& history) {
    const std::size_t coming = history.earlier.size() + history.records.size();
    process_.events.reserve(process_.events.capacity() + coming + coming / 16);
    process_.blocks.reserve(process_.blocks.capacity() + coming - history.subjects.size());
    if (history.reserved > 0) add_event(Event::Kind::reserve, device, kNone, history.reserved);
    std::vector<Id> blocks;
    for (const Record& record : history.earlier) {
      Stack stack = stacks_.read(record.frames);
      if (!stack.role && stack.phase == Phase::optimizer) stack.role = Role::optimizer;
      if (!stack.role && stack.phase == Phase::forward) stack.role = Role::activations;
      blocks.push_back(add_block(device, record, stack));
    }
    return blocks;
  }

  void enter(Phase phase) {
    if (phase == phase_) return;
    if (phase_ == Phase::backward) add_event(Event::Kind::backward_end, -1);
    if (phase_ == Phase::optimizer) {
      add_event(Event::Kind::step_end, -1);
      ++step_;
    }
    phase_ = phase;
    add_event(Event::Kind::phase, -1);
  }

  // An allocation whose stack says nothing, such as the next batch, continues the set-up or starts a forward pass.
  [[nodiscard]] Phase phase_of(const Stack& stack) const {
    if (stack.phase) return *stack.phase;
    // Recorded with Python frames only, the autograd thread has none.
    if (stack.empty) return phase_ == Phase::forward ? Phase::backward : phase_;
    return phase_ == Phase::optimizer ? Phase::forward : phase_;
  }

  void add_history(int device, const DeviceHistory& history, std::vector<Id>& blocks) {
    Bytes reserved = history.reserved, allocated = 0;
    for (const Record& block : history.earlier) allocated += block.size;
    auto subject = history.subjects.begin();
    phase_ = Phase::setup;
    step_ = 1;
    for (const Record& record : history.records) {
      if (record.action == Record::Action::free) {
        const Id id = blocks[*subject++];
        allocated -= process_.blocks[id].size;
        process_.blocks[id].freed = add_event(Event::Kind::free, device, id, process_.blocks[id].size);
      } else if (record.action == Record::Action::reserve || record.action == Record::Action::release) {
        reserved += record.action == Record::Action::reserve ? record.size : -record.size;
        add_event(Event::Kind::reserve, device, kNone, std::max<Bytes>(reserved, 0));
      } else {
        const Stack& stack = stacks_.read(record.frames);
        enter(phase_of(stack));
        if (record.action == Record::Action::allocate) {
          blocks.push_back(add_block(device, record, stack));
          allocated += record.size;
        } else if (process_.failures.empty()) {
          process_.failures.push_back(
              {device, record.size, allocated, reserved, add_event(Event::Kind::failure, device, 0), stack.frame});
        }
      }
    }
    if (phase_ == Phase::backward) add_event(Event::Kind::backward_end, -1);
    if (phase_ == Phase::optimizer && process_.failures.empty()) add_event(Event::Kind::step_end, -1);
  }

  const Pickle& pickle_;
  const std::string& name_;
  Process& process_;
  StackReader stacks_;
  std::size_t budget_;
  Bytes sum_ = 0;
  std::map<int, DeviceHistory> devices_;
  Phase phase_ = Phase::setup;
  int step_ = 1;
  const Value action_ = pickle_.word("action"), address_ = pickle_.word("addr"), size_ = pickle_.word("size"),
              stream_ = pickle_.word("stream"), frames_ = pickle_.word("frames");
};

}  // namespace

Trace import_snapshot(Input& input) {
  const Pickle pickle(input);
  Trace trace{.imported = true};
  Importer(pickle, input.name(), trace.processes.emplace_back()).run();
  for (const Block& block : trace.processes[0].blocks) trace.card_count = std::max(trace.card_count, block.device + 1);
  return trace;
}

}  // namespace oomless::trace

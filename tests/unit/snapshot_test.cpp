#include "trace/snapshot/snapshot.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "trace/snapshot/pickle.h"
#include "trace/snapshot/pickle_writer.h"

namespace oomless::trace {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using Stack = std::vector<std::pair<std::string, std::string>>;  // file and function, innermost first

const Stack kForward{
    {"site-packages/torch/nn/modules/linear.py", "forward"}, {"net.py", "forward"}, {"train.py", "main"}};
const Stack kBackward{{"??", "torch::autograd::Engine::thread_main()"}};
const Stack kStep{{"site-packages/torch/optim/adam.py", "step"}, {"train.py", "main"}};

struct Entry {
  std::string action;
  std::int64_t address, size;
  Stack stack;
};

// The final state is one segment of 1000 bytes that holds `blocks`.
std::string snapshot(const std::vector<Entry>& blocks, const std::vector<Entry>& history) {
  PickleWriter out;
  const auto write = [&](const std::vector<Entry>& entries, const char* action_key, const char* address_key) {
    out.begin_list();
    for (const Entry& entry : entries) {
      out.begin_dictionary();
      out.entry(action_key, entry.action);
      out.entry(address_key, entry.address);
      out.entry("size", entry.size);
      out.write("frames");
      out.begin_list();
      for (const auto& [file, function] : entry.stack) {
        out.begin_dictionary();
        out.entry("filename", file);
        out.entry("name", function);
        out.entry("line", 7);
        out.end_dictionary();
      }
      out.end_list();
      out.end_dictionary();
    }
    out.end_list();
  };
  out.begin_dictionary();
  out.write("segments");
  out.begin_list();
  out.begin_dictionary();
  out.entry("total_size", 1000);
  out.write("blocks");
  write(blocks, "state", "address");
  out.end_dictionary();
  out.end_list();
  out.write("device_traces");
  out.begin_list();
  write(history, "action", "addr");
  out.end_list();
  out.end_dictionary();
  return out.finish();
}

Process imported(std::string bytes) {
  Input input = Input::of_bytes(std::move(bytes));
  return import_snapshot(input).processes.at(0);
}

std::string refusal(std::string bytes) {
  try {
    imported(std::move(bytes));
  } catch (const UserError& error) {
    return error.what();
  }
  return "accepted";
}

std::string one_step() {
  return snapshot({{"active_allocated", 0, 100}, {"active_allocated", 300, 100}, {"active_allocated", 400, 100}},
                  {{"free_requested", 900, 7},
                   {"segment_alloc", 0, 400},
                   {"alloc", 200, 50, kForward},
                   {"alloc", 300, 100, kBackward},
                   {"free_requested", 200, 50},
                   {"free_completed", 200, 50},
                   {"alloc", 400, 100, kStep},
                   {"alloc", 200, 30, kStep},
                   {"free_requested", 200, 30},
                   {"oom", 0, 5000, kForward}});
}

TEST(Snapshot, RebuildsTheStartAndInfersRoles) {
  const Process process = imported(one_step());
  std::vector<std::pair<Bytes, Role>> blocks;
  blocks.reserve(process.blocks.size());
  for (const Block& block : process.blocks) blocks.emplace_back(block.size, block.role);
  using P = std::pair<Bytes, Role>;
  EXPECT_THAT(blocks, ElementsAre(P{7, Role::other}, P{100, Role::weights}, P{50, Role::activations},
                                  P{100, Role::gradients}, P{100, Role::optimizer}, P{30, Role::other}));
  EXPECT_EQ(process.events[0].bytes, 600);
  const Failure& failure = process.failures.at(0);
  EXPECT_EQ(std::tuple(failure.requested, failure.allocated, failure.reserved), std::tuple(5000, 300, 1000));
  EXPECT_EQ(process.frames[failure.frame].file, "net.py");
  EXPECT_EQ(process.events[failure.event].step, 2);
}

TEST(Snapshot, SurvivesARoundTrip) {
  const auto live_over_time = [](const Process& process) {
    std::vector<Bytes> totals{0};
    for (const Event& event : process.events) {
      if (event.kind == Event::Kind::allocate) totals.push_back(totals.back() + process.blocks[event.index].size);
      if (event.kind == Event::Kind::free) totals.push_back(totals.back() - process.blocks[event.index].size);
    }
    return totals;
  };
  const Process first = imported(one_step()), second = imported(export_snapshot(first));
  EXPECT_EQ(live_over_time(second), live_over_time(first));
  EXPECT_EQ(second.failures.at(0).requested, 5000);
}

TEST(Snapshot, EveryTruncationIsRefused) {
  const std::string whole = one_step();
  for (std::size_t length = 0; length < whole.size(); length += 7) {
    EXPECT_THAT(refusal(whole.substr(0, length)), HasSubstr("truncated"));
  }
}

TEST(Snapshot, RefusesCodeAndNamesIt) {
  EXPECT_THAT(refusal("\x80\x02"
                      "ccollections\nOrderedDict\n)R."),
              HasSubstr("would run code (collections.OrderedDict)"));
  EXPECT_THAT(refusal("\x80\x04\x8c\x04math\x8c\x03sin\x93."), HasSubstr("would run code (math.sin)"));
}

TEST(Snapshot, RefusesPastItsLimits) {
  EXPECT_THAT(refusal("\x80\x04" + std::string(1000, '(')), HasSubstr("nesting"));
  EXPECT_THAT(refusal("\x80\x04X\xff\xff\xff\x7f"), HasSubstr("one string"));
  EXPECT_THAT(refusal("\x80\x04Nr\xff\xff\xff\x7f."), HasSubstr("damaged"));
  EXPECT_THAT(refusal("\x80\x04}."), HasSubstr("no 'segments'"));
  EXPECT_THAT(refusal(snapshot({}, {{"alloc", 0, -5}})), HasSubstr("impossible"));
}

TEST(Pickle, AListMayGrowAndHoldItselfWithoutTouchingItsTwin) {
  // a = [1]; b = [1]; a += [a, -2]; (a, b)
  Input input = Input::of_bytes(
      "\x80\x04]\x94K\x01"
      "a(h\x00J\xfe\xff\xff\xff"
      "e]K\x01"
      "a\x86."s);
  const Pickle pickle(input);
  const auto pair = pickle.items(pickle.root());
  ASSERT_EQ(pickle.items(pair[0]).size(), 3U);
  EXPECT_EQ(pickle.items(pair[0])[1], pair[0]);
  EXPECT_EQ(pickle.integer(pickle.items(pair[0])[2]), -2);
  EXPECT_EQ(pickle.items(pair[1]).size(), 1U);
}

}  // namespace
}  // namespace oomless::trace

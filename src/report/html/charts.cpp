#include "report/html/charts.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace oomless::report {
namespace {

using Json = nlohmann::json;
using trace::Event;
using trace::Id;
using trace::kNone;

constexpr std::size_t kMaxPoints = 2400, kMaxDepth = 24;
constexpr Bytes kSmallestShare = 4000;  // a node under 1/4000 of the peak is not drawn

std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string line_name(const trace::Frame& frame) { return fmt::format("{}:{}", base_name(frame.file), frame.line); }

struct Moment {
  analysis::Breakdown kinds{};
  Bytes allocated = -1, reserved = 0;
  Event event;
};

struct Node {
  std::string detail;
  analysis::Breakdown kinds{};
  Bytes bytes = 0;
  std::map<std::string, std::size_t> children;
};

struct Step {
  std::string name, detail;
};

// From the root to the line that made the block.
std::vector<Step> path_of(const trace::Process& process, const trace::Block& block) {
  std::vector<Step> path;
  const auto add_frame = [&](const trace::Frame& frame) {
    path.push_back({line_name(frame), frame.source.empty() ? frame.function : frame.source});
  };
  if (!block.name.empty()) {
    path.push_back({block.name, ""});
  } else if (!process.modules.empty() && block.frame != kNone) {
    add_frame(process.frames[block.frame]);
  }
  if (process.modules.empty()) {
    for (Id at = block.frame; at != kNone && path.size() < kMaxDepth; at = process.frames[at].caller) {
      add_frame(process.frames[at]);
    }
  }
  for (Id at = block.module; at != kNone && path.size() < kMaxDepth; at = process.modules[at].parent) {
    const trace::Module& module = process.modules[at];
    const std::string prefix = module.parent == kNone ? "" : process.modules[module.parent].name + '.';
    path.push_back({module.name.substr(module.name.starts_with(prefix) ? prefix.size() : 0), module.type});
  }
  if (block.module == kNone && (path.empty() || !process.modules.empty())) {
    path.push_back({process.modules.empty() ? "no Python stack" : "outside modules", ""});
  }
  std::reverse(path.begin(), path.end());
  return path;
}

Json node_json(const std::vector<Node>& nodes, std::size_t index, const std::string& name) {
  const Node& node = nodes[index];
  Json children = Json::array();
  for (const auto& [child_name, child] : node.children) {
    if (nodes[child].bytes > nodes[0].bytes / kSmallestShare) children.push_back(node_json(nodes, child, child_name));
  }
  return {
      {"name", name}, {"detail", node.detail}, {"bytes", node.bytes}, {"kinds", node.kinds}, {"children", children}};
}

}  // namespace

std::string timeline_json(const trace::Trace& trace, const analysis::Result& result, const analysis::Device& device) {
  const trace::Process& process = trace.processes[device.process];
  const auto changes_memory = [&](const Event& event) {
    return (event.kind == Event::Kind::allocate || event.kind == Event::Kind::free) &&
           process.blocks[event.index].device == device.recorded_index;
  };
  const auto changes = static_cast<std::size_t>(std::ranges::count_if(process.events, changes_memory));
  std::vector<Moment> fullest(std::min(changes, kMaxPoints));
  const bool fails_here = result.oom && result.oom->device == device.index && result.oom->process == device.process;
  Json failure;
  Moment now{.allocated = 0};
  std::size_t seen = 0;
  for (Id at = 0; at < process.events.size() && seen < changes; ++at) {
    now.event = process.events[at];
    const std::size_t point = seen * fullest.size() / changes;
    if (fails_here && at == result.oom->event) failure = point;
    if (now.event.kind == Event::Kind::reserve && now.event.device == device.recorded_index)
      now.reserved = now.event.bytes;
    if (!changes_memory(now.event)) continue;
    const trace::Block& block = process.blocks[now.event.index];
    const Bytes change = now.event.kind == Event::Kind::allocate ? block.size : -block.size;
    now.kinds[static_cast<std::size_t>(block.role)] += change;
    now.allocated += change;
    if (now.allocated > fullest[point].allocated || fullest[point].event.index == kNone) fullest[point] = now;
    ++seen;
  }

  Json points = Json::array();
  for (const Moment& moment : fullest) {
    const Id frame = process.blocks[moment.event.index].frame;
    points.push_back({moment.kinds, moment.reserved, moment.event.phase, moment.event.step,
                      frame == kNone ? "" : line_name(process.frames[frame])});
  }
  return dump({{"points", points},
               {"kinds", trace::kRoleNames},
               {"phases", trace::kPhaseNames},
               {"capacity", device.capacity},
               {"outside", device.outside},
               {"failure", failure}});
}

std::string peak_tree_json(const trace::Process& process, const analysis::Device& device) {
  std::vector<Node> nodes(1);
  for (const Id id : device.blocks_at_peak) {
    const trace::Block& block = process.blocks[id];
    std::size_t at = 0;
    const auto count = [&] {
      nodes[at].bytes += block.size;
      nodes[at].kinds[static_cast<std::size_t>(block.role)] += block.size;
    };
    count();
    for (Step& step : path_of(process, block)) {
      at = nodes[at].children.try_emplace(step.name, nodes.size()).first->second;
      if (at == nodes.size()) nodes.push_back({.detail = std::move(step.detail)});
      count();
    }
  }
  return dump({{"kinds", trace::kRoleNames}, {"root", node_json(nodes, 0, "peak")}});
}

}  // namespace oomless::report

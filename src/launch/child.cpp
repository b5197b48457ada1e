#include "launch/child.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>

#include <fstream>
#include <set>

#include "base/files.h"
#include "base/text.h"
#include "hub/gateway.h"
#include "launch/layout.h"
#include "launch/process.h"
#include "launch/scratch.h"
#include "launch/ways.h"

namespace oomless::launch {
namespace fs = std::filesystem;
namespace {

constexpr std::size_t kMostNamedServers = 5;

std::string hub_address() {
  const char* chosen = std::getenv("HF_ENDPOINT");
  std::string address = chosen && *chosen ? chosen : "https://huggingface.co";
  while (address.ends_with('/')) address.pop_back();
  return address;
}

std::set<std::string> lines_of(const fs::path& file) {
  std::set<std::string> lines;
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) lines.insert(printable(line));
  return lines;
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) environment.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return environment;
}

struct Sandbox::State {
  Scratch scratch;
  const fs::path exchange = part(layout::kExchange);
  const std::string network = part(layout::kNetwork);
  Way way{};
  std::string library;
  std::optional<hub::Gateway> gateway;  // absent without isolation

  std::string part(const char* name) const {
    std::string folder = scratch.path().string() + name;
    fs::create_directory(folder);
    return folder;
  }

  void isolate() {
    way = choose_way(scratch.path());
    for (const char* name : {layout::kUpper, layout::kGone}) part(name);
    // By a link, as LD_PRELOAD cannot quote a space in the installation's path.
    library = network + "/sandbox.so";
    fs::create_symlink(fs::canonical(library_for(way)), library);
    gateway.emplace(hub_address());
    struct stat listener;
    require(::fstat(gateway->listener(), &listener), "open the gateway");
    write_file(fmt::format("{}/{}", network, listener.st_ino), "");
    write_file(network + layout::kServedLog, fmt::format("{}\n", gateway->port()));
  }

  void prepare(Environment& environment) const {
    std::string& preloaded = environment["LD_PRELOAD"];
    preloaded += (preloaded.empty() ? "" : ":") + library;
    environment[layout::kFolderVariable] = scratch.path();
    environment["OOMLESS_GATEWAY"] = gateway->address();
    environment["OOMLESS_HUB"] = hub_address();
    environment["HF_ENDPOINT"] = gateway->address() + "/hub";
    environment["HF_HUB_DISABLE_XET"] = environment["HF_HUB_DISABLE_TELEMETRY"] = "1";
    environment["HF_HUB_ENABLE_HF_TRANSFER"] = "0";
    // The gateway uses the user's proxy; the command cannot reach it.
    for (const char* name : {"http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"}) {
      environment.erase(name);
    }
  }

  // A client that tried before its server was up is no news.
  [[nodiscard]] std::vector<std::string> refused_servers() const {
    const std::set<std::string> served = lines_of(network + layout::kServedLog);
    std::vector<std::string> refused;
    for (const std::string& server : lines_of(network + layout::kRefusedLog)) {
      if (!served.contains(server.substr(server.rfind(':') + 1))) refused.push_back(server);
    }
    return refused;
  }
};

Sandbox::Sandbox(bool isolate) : state_(std::make_unique<State>()) {
  if (isolate) state_->isolate();
}

Sandbox::~Sandbox() = default;

const fs::path& Sandbox::exchange_folder() const { return state_->exchange; }

Ending Sandbox::run(const Command& command) {
  const State& state = *state_;
  if (!state.gateway) return run_process(command, {{state.scratch.lifeline()}, {}});
  Command confined = command;
  state.prepare(confined.environment);
  const auto enter = [&] {
    confine(state.way, state.scratch.path(), command);
    if (uses_namespaces(state.way)) state.gateway->extend_to_this_namespace();
  };
  return run_process(confined, {{state.scratch.lifeline(), state.gateway->door()}, enter});
}

std::vector<std::string> Sandbox::remarks() const {
  if (!state_->gateway) return {};
  std::vector<std::string> remarks = state_->gateway->remarks(), refused = state_->refused_servers();
  if (refused.size() > kMostNamedServers) {
    refused[kMostNamedServers] = fmt::format("{} more", refused.size() - kMostNamedServers);
    refused.resize(kMostNamedServers + 1);
  }
  if (!refused.empty())
    remarks.push_back(fmt::format("The sandbox refused connections to {}.", fmt::join(refused, ", ")));
  return remarks;
}

}  // namespace oomless::launch

#include "launch/child.h"

#include "launch/process.h"
#include "launch/scratch.h"

namespace oomless::launch {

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
  std::filesystem::path exchange = scratch.path() / "exchange";
};

Sandbox::Sandbox(bool /*isolate*/) : state_(std::make_unique<State>()) {
  std::filesystem::create_directory(state_->exchange);
}

Sandbox::~Sandbox() = default;

const std::filesystem::path& Sandbox::exchange_folder() const { return state_->exchange; }

Ending Sandbox::run(const Command& command) { return run_process(command, {{state_->scratch.lifeline()}, {}}); }

std::vector<std::string> Sandbox::remarks() const { return {}; }

}  // namespace oomless::launch

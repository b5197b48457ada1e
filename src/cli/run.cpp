#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/files.h"
#include "cli/command_line.h"
#include "plan/plan.h"

namespace oomless::cli {
namespace {

namespace fs = std::filesystem;

struct Options {
  std::string plan;
  std::vector<std::string> command;
};

void inject(const fs::path& plan) {
  std::string path = (parts_folder() / "python/inject").string();
  if (const char* own = std::getenv("PYTHONPATH"); own && *own) path += fmt::format(":{}", own);
  ::setenv("PYTHONPATH", path.c_str(), 1);
  ::setenv("OOMLESS_PLAN", fs::absolute(plan).c_str(), 1);
}

// Python's -I, -E and -S would skip the plan without a word.
void require_injectable(const std::vector<std::string>& command) {
  if (!fs::path(command[0]).filename().string().starts_with("python")) return;
  for (std::size_t index = 1; index < command.size() && command[index].starts_with('-'); ++index) {
    const std::string& word = command[index];
    const std::string flags = word.substr(0, word.find_first_of("cmWX-", 1));
    if (flags.find_first_of("IES") != std::string::npos) {
      throw UserError(fmt::format("Python ignores the plan under {}. Leave that out, or call oomless.apply().", word));
    }
    if (flags.size() < word.size()) return;
  }
}

// The command takes this process's place, so signals, the terminal and the exit status are its own.
int run(const Options& options) {
  if (options.command.empty()) throw UserError("Give the command after --, as in: oomless run -- python train.py");
  if (options.plan.empty() && !fs::exists("plan.json")) {
    throw UserError("There is no plan.json here. Name a plan with --plan, or make one with `oomless fit`.");
  }
  const fs::path file = options.plan.empty() ? "plan.json" : options.plan;
  if (!plan::read_plan(file).fixes.empty()) {
    require_injectable(options.command);
    inject(file);
  }
  std::vector<std::string> words = options.command;
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  ::execvp(arguments[0], arguments.data());
  throw UserError(fmt::format("Cannot run {}: {}.", words[0], std::strerror(errno)));
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<Options>();
  line.option("--plan", "FILE", options->plan, "The plan to apply (default: plan.json)");
  line.command(options->command);
  return [options] { return run(*options); };
}

const Registration registration(30, "run", "Run a command for real, with a plan applied", declare);

}  // namespace
}  // namespace oomless::cli

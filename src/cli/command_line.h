// Declares a command's options. CLI11 parses them in one source file, as it is slow to compile.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace oomless::cli {

class CommandLine {
 public:
  explicit CommandLine(CLI::App& app) : app_(app) {}

  // A name without dashes is a required positional argument.
  void option(const std::string& name, const std::string& metavar, std::string& value, const std::string& help);
  void option(const std::string& name, const std::string& metavar, int& positive_value, const std::string& help);
  void repeated(const std::string& name, const std::string& metavar, std::vector<std::string>& values,
                const std::string& help);
  // A flag without help is for tests, and is not listed.
  void flag(const std::string& name, bool& value, const std::string& help);
  // The words after `--`.
  void command(std::vector<std::string>& words);

 private:
  CLI::App& app_;
};

// Runs after parsing and returns the exit status.
using Action = std::function<int()>;

// One of these at namespace scope in a file of src/cli adds a command. `order` is its place in the help.
struct Registration {
  Registration(int order, const char* name, const char* summary, Action (*declare)(CommandLine&));
};

int run_command_line(int argc, char** argv);

}  // namespace oomless::cli

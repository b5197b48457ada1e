#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <map>

#include "base/error.h"

namespace oomless::cli {
namespace {

struct Entry {
  const char* name;
  const char* summary;
  Action (*declare)(CommandLine&);
};

std::multimap<int, Entry>& entries() {
  static std::multimap<int, Entry> all;
  return all;
}

// What follows the first `--` never reaches the parser, so the user's own flags cannot be taken for ours.
std::vector<std::string> user_command;
std::map<const CLI::App*, std::vector<std::string>*> command_takers;

}  // namespace

void CommandLine::option(const std::string& name, const std::string& metavar, std::string& value,
                         const std::string& help) {
  app_.add_option(name, value, help)->type_name(metavar)->required(name.front() != '-');
}

void CommandLine::option(const std::string& name, const std::string& metavar, int& positive_value,
                         const std::string& help) {
  app_.add_option(name, positive_value, help)->type_name(metavar)->check(CLI::Range(1, 1'000'000'000).description(""));
}

void CommandLine::repeated(const std::string& name, const std::string& metavar, std::vector<std::string>& values,
                           const std::string& help) {
  app_.add_option(name, values, help)->type_name(metavar)->allow_extra_args(false);
}

void CommandLine::flag(const std::string& name, bool& value, const std::string& help) {
  app_.add_flag(name, value, help)->group(help.empty() ? "" : "Options");
}

void CommandLine::command(std::vector<std::string>& words) {
  command_takers[&app_] = &words;
  app_.footer("The command follows `--`: oomless " + app_.get_name() + " [OPTIONS] -- python train.py");
}

Registration::Registration(int order, const char* name, const char* summary, Action (*declare)(CommandLine&)) {
  entries().emplace(order, Entry{name, summary, declare});
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Says whether a PyTorch command fits a GPU, why not, and how to make it fit. Needs no GPU.", "oomless");
  app.set_version_flag("--version", "oomless " OOMLESS_VERSION);
  app.require_subcommand(0, 1);
  std::map<const CLI::App*, Action> actions;
  for (const auto& [order, entry] : entries()) {
    CLI::App* subcommand = app.add_subcommand(entry.name, entry.summary);
    CommandLine line(*subcommand);
    actions[subcommand] = entry.declare(line);
  }

  char** dashes = std::find(argv, argv + argc, std::string_view("--"));
  if (dashes != argv + argc) user_command.assign(dashes + 1, argv + argc);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ExtrasError& error) {
    throw UserError(std::string(error.what()) + ". A command to run goes after `--`; --help lists the options.");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kYes : kCannot;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kCannot;
  }

  const CLI::App* chosen = app.get_subcommands().front();
  if (const auto taker = command_takers.find(chosen); taker != command_takers.end()) {
    if (user_command.empty()) {
      throw UserError("No command to run. Put it after `--`: oomless " + chosen->get_name() + " -- python train.py");
    }
    *taker->second = user_command;
  } else if (!user_command.empty()) {
    throw UserError("`oomless " + chosen->get_name() + "` takes no command after `--`.");
  }
  return actions.at(chosen)();
}

}  // namespace oomless::cli

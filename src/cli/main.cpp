#include <cstdio>
#include <exception>

#include "base/error.h"
#include "base/text.h"
#include "cli/checked_run.h"
#include "cli/command_line.h"
#include "launch/child.h"

int main(int argc, char** argv) {
  try {
    return oomless::cli::run_command_line(argc, argv);
  } catch (const oomless::launch::Interrupted& interruption) {
    std::fputs("oomless: interrupted.\n", stderr);
    return 128 + interruption.signal;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "oomless: %s\n", oomless::printable(error.what()).c_str());
    return dynamic_cast<const oomless::cli::ScriptFailure*>(&error) ? oomless::kScriptFailed : oomless::kCannot;
  }
}

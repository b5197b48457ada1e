#include "launch/child.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>

#include "base/error.h"
#include "base/files.h"

namespace oomless::launch {
namespace {
namespace fs = std::filesystem;

Command shell(const std::string& script) { return {{"sh", "-c", script}, current_environment()}; }

TEST(Child, KeepsStatusAndBothStreams) {
  const Ending ending = Sandbox(false).run(shell("echo out; echo err >&2; cat; exit 7"));
  EXPECT_EQ(ending.status, 7);
  EXPECT_EQ(ending.output, "out\nerr\n");
  EXPECT_FALSE(ending.stopped);
}

TEST(Child, ReportsASignal) { EXPECT_EQ(Sandbox(false).run(shell("kill -TERM 0")).status, 128 + SIGTERM); }

TEST(Child, KeepsTheTailOfLongOutput) {
  const Ending ending = Sandbox(false).run(shell("seq 300000"));
  EXPECT_EQ(ending.output.size(), 256 * 1024);
  EXPECT_THAT(ending.output, testing::EndsWith("\n300000\n"));
}

TEST(Child, NamesAMissingCommand) {
  EXPECT_THAT(
      [] {
        Sandbox(false).run({{"no-such-trainer"}, current_environment()});
      },
      testing::ThrowsMessage<UserError>(testing::HasSubstr("no-such-trainer: no such command")));
}

TEST(Child, StoppingEndsDaemonsAndRemovesTheFolder) {
  fs::path folder;
  {
    Sandbox sandbox(false);
    folder = sandbox.exchange_folder();
    Command command = shell("cd " + folder.string() + "; (setsid sleep 600 & echo $! >new; mv new pid); sleep 600");
    command.should_stop = [&] { return fs::exists(folder / "pid"); };
    EXPECT_TRUE(sandbox.run(command).stopped);
    EXPECT_NE(::kill(std::stoi(read_file(folder / "pid")), 0), 0);
  }
  EXPECT_FALSE(fs::exists(folder.parent_path()));
}

}  // namespace
}  // namespace oomless::launch

#include "launch/real_run.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "base/system.h"
#include "launch/process.h"

namespace oomless::launch {
namespace {

// Python's -I, -E and -S would skip the plan without a word.
void require_injectable(const std::vector<std::string>& command) {
  if (!std::filesystem::path(command[0]).filename().string().starts_with("python")) return;
  for (std::size_t index = 1; index < command.size() && command[index].starts_with('-'); ++index) {
    const std::string& word = command[index];
    const std::string flags = word.substr(0, word.find_first_of("cmWX-", 1));
    if (flags.find_first_of("IES") != std::string::npos) {
      throw UserError(fmt::format("Python ignores the plan under {}. Leave that out, or call oomless.apply().", word));
    }
    if (flags.size() < word.size()) return;
  }
}

// The terminal's own signals reach the command directly, as it shares this process group. A hang-up goes to the
// session's leader alone.
bool is_for_the_command(const siginfo_t& signal, pid_t command) {
  return signal.si_signo != SIGCHLD && (signal.si_signo == SIGHUP || signal.si_code != SI_KERNEL) &&
         signal.si_pid != command;
}

}  // namespace

Environment with_injection(const std::vector<std::string>& command, const Environment& variables) {
  require_injectable(command);
  Environment environment = variables;
  environment.merge(current_environment());
  std::string& path = environment["PYTHONPATH"];
  path = (parts_folder() / "python/inject").string() + (path.empty() ? "" : ":") + path;
  return environment;
}

void replace_with(const std::vector<std::string>& command, const Environment& environment) {
  std::vector<std::string> words = command, variables;
  for (const auto& [name, value] : environment) variables.push_back(fmt::format("{}={}", name, value));
  ::execvpe(words[0].c_str(), pointers_to(words).data(), pointers_to(variables).data());
  throw UserError(fmt::format("Cannot run {}: {}.", words[0], std::strerror(errno)));
}

int supervise(const std::vector<std::string>& command, const Environment& environment) {
  sigset_t watched, before;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM})
    sigaddset(&watched, signal);
  std::signal(SIGCHLD, SIG_DFL);
  pthread_sigmask(SIG_BLOCK, &watched, &before);
  Pipe failure;
  const auto child = static_cast<pid_t>(require(::fork(), "start a process"));
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    try {
      replace_with(command, environment);
    } catch (const UserError& error) {
      write_all(failure.writer.get(), error.what());
    }
    ::_exit(kCannot);
  }
  failure.writer.close();
  const std::string message = read_to_end(failure.reader.get());
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t signal{};
    if (::sigwaitinfo(&watched, &signal) > 0 && is_for_the_command(signal, child)) ::kill(child, signal.si_signo);
  }
  // One that came with the command's end has been dealt with there.
  for (const timespec at_once{}; ::sigtimedwait(&watched, nullptr, &at_once) > 0;) {
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (!message.empty()) throw UserError(message);
  return status;
}

int end_like(int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    const rlimit no_core{0, 0};
    ::setrlimit(RLIMIT_CORE, &no_core);
    std::signal(WTERMSIG(wait_status), SIG_DFL);
    std::raise(WTERMSIG(wait_status));
  }
  return exit_status(wait_status);
}

}  // namespace oomless::launch

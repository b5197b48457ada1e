#include "launch/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <sstream>

#include "base/error.h"
#include "base/secrets.h"
#include "base/system.h"
#include "launch/scratch.h"

namespace oomless::launch {
namespace {

constexpr std::size_t kKeptOutput = 256 * 1024;
constexpr std::chrono::milliseconds kPollPeriod{100};

std::vector<pid_t> descendants() {
  std::multimap<pid_t, pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end; entry.increment(error)) {
    const pid_t process = std::atoi(entry->path().filename().c_str());
    if (process <= 0) continue;
    const Descriptor file(::open((entry->path() / "stat").c_str(), O_RDONLY));
    const std::string line = read_to_end(file.get());
    char state = 0;
    pid_t parent = 0;
    if (std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent) children.emplace(parent, process);
  }
  std::vector<pid_t> found{::getpid()};
  for (std::size_t index = 0; index < found.size(); ++index) {
    const auto [first, last] = children.equal_range(found[index]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

// Orphans come to the keeper, so it has no child only when the whole tree is gone.
void end_descendants() {
  for (;;) {
    pid_t reaped = 0;
    while ((reaped = ::waitpid(-1, nullptr, WNOHANG)) > 0) {
    }
    if (reaped < 0) return;
    bool any_killed = false;
    for (const pid_t process : descendants()) any_killed |= ::kill(process, SIGKILL) == 0;
    if (!any_killed) return;  // what is left runs as another user
    ::usleep(5000);
  }
}

void become(const Command& command, const Confinement& confinement, int output) {
  ::setpgid(0, 0);  // a script that signals its own group must not reach the keeper
  ::dup2(output, STDOUT_FILENO);
  ::dup2(output, STDERR_FILENO);
  const rlimit no_core{0, 0};
  ::setrlimit(RLIMIT_CORE, &no_core);
  if (confinement.enter) confinement.enter();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);

  std::vector<std::string> words = command.words, variables;
  for (const auto& [name, value] : command.environment)
    variables.push_back(std::string(name).append("=").append(value));
  std::vector<char*> arguments = pointers_to(words), environment = pointers_to(variables);
  environ = environment.data();
  ::execvp(arguments[0], arguments.data());
  const std::string reason = errno == ENOENT ? "no such command" : std::strerror(errno);
  throw UserError("Cannot run " + words[0] + ": " + reason + ".");
}

[[noreturn]] void report_failure_of(const std::function<void()>& action, int failure) {
  try {
    action();
  } catch (const std::exception& error) {
    write_all(failure, error.what());
  }
  ::_exit(0);
}

// Returns when the command has ended, or oomless has let go of `leash`.
int watch(pid_t command, int leash) {
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  const Descriptor signals(::signalfd(-1, &child_ended, SFD_NONBLOCK));
  std::array<pollfd, 2> events{{{leash, POLLIN, 0}, {signals.get(), POLLIN, 0}}};
  while (!events[0].revents) {
    int status = 0;
    for (pid_t reaped = 0; (reaped = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (reaped == command) return exit_status(status);
    }
    ::poll(events.data(), events.size(), kPollPeriod.count());
    read_to_end(signals.get());
  }
  return 128 + SIGKILL;
}

class Keeper {
 public:
  Keeper(const Command& command, const Confinement& confinement) {
    std::vector<int> kept = confinement.kept_descriptors;
    kept.insert(kept.end(), {leash_.reader.get(), output_.writer.get(), failure_.writer.get(), alive_.writer.get()});
    process_ = fork_detached("sandbox-keeper", kept);
    if (process_ == 0) keep(command, confinement);
    for (Pipe* pipe : {&output_, &failure_, &alive_}) pipe->writer.close();
    ::fcntl(output(), F_SETFL, O_NONBLOCK);
  }
  ~Keeper() { finish(); }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  [[nodiscard]] int output() const { return output_.reader.get(); }
  [[nodiscard]] int ended() const { return alive_.reader.get(); }
  [[nodiscard]] std::string failure_to_start() const { return read_to_end(failure_.reader.get()); }
  int finish() {
    leash_.writer.close();
    return process_ ? wait_for(std::exchange(process_, 0)) : 0;
  }

 private:
  [[noreturn]] void keep(const Command& command, const Confinement& confinement) {
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    const pid_t child = ::fork();
    const auto start = [&] {
      require(child, "start a process");
      become(command, confinement, output_.writer.get());
    };
    if (child <= 0) report_failure_of(start, failure_.writer.get());
    failure_.writer.close();
    const int status = watch(child, leash_.reader.get());
    end_descendants();
    ::_exit(status);
  }

  Pipe leash_, output_, failure_, alive_;
  pid_t process_ = 0;
};

// The command's output, without its secrets.
class Output {
 public:
  explicit Output(bool show) : show_(show) {}

  bool collect(int descriptor) {
    std::array<char, 1 << 16> buffer;
    const ssize_t count = ::read(descriptor, buffer.data(), buffer.size());
    if (count > 0) keep(stream_.add({buffer.data(), static_cast<std::size_t>(count)}));
    return count > 0;
  }

  std::string finish(int descriptor) {
    while (collect(descriptor)) {
    }
    keep(stream_.finish());
    return kept_.substr(kept_.size() - std::min(kept_.size(), kKeptOutput));
  }

 private:
  void keep(const std::string& text) {
    if (show_) write_all(STDERR_FILENO, text);
    kept_ += text;
    if (kept_.size() > 2 * kKeptOutput) kept_.erase(0, kept_.size() - kKeptOutput);
  }

  bool show_;
  MaskedStream stream_;
  std::string kept_;
};

}  // namespace

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

Ending run_process(const Command& command, const Confinement& confinement) {
  if (command.words.empty()) throw UserError("There is no command to run. Give it after --.");
  remember_secrets(command.words);
  const DeferredSignals signals;
  Keeper keeper(command, confinement);
  if (const std::string failure = keeper.failure_to_start(); !failure.empty()) throw UserError(failure);

  Ending ending;
  Output output(command.show_output);
  std::array<pollfd, 2> events{{{keeper.ended(), POLLIN, 0}, {keeper.output(), POLLIN, 0}}};
  auto next_question = std::chrono::steady_clock::now() + kPollPeriod;
  while (!signals.received() && !ending.stopped) {
    ::poll(events.data(), events.size(), kPollPeriod.count());
    if (events[0].revents) break;
    output.collect(keeper.output());
    if (!command.should_stop || std::chrono::steady_clock::now() < next_question) continue;
    ending.stopped = command.should_stop();
    next_question = std::chrono::steady_clock::now() + kPollPeriod;
  }
  ending.status = keeper.finish();
  ending.output = output.finish(keeper.output());
  if (signals.received()) throw Interrupted{signals.received()};
  return ending;
}

std::string try_in_child(const std::function<void()>& attempt) {
  Pipe failure;
  const pid_t child = fork_detached("sandbox-probe", {failure.writer.get()});
  if (child == 0) report_failure_of(attempt, failure.writer.get());
  failure.writer.close();
  const std::string message = read_to_end(failure.reader.get());
  return wait_for(child) != 0 && message.empty() ? "The system ended the attempt." : message;
}

}  // namespace oomless::launch

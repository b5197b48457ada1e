#include "base/input.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace oomless {
namespace {

using namespace std::string_view_literals;

constexpr std::array<std::pair<std::string_view, const char*>, 4> kCompressors{
    {{"\x1f\x8b"sv, "gzip"}, {"\xfd\x37zXZ\0"sv, "xz"}, {"\x28\xb5\x2f\xfd"sv, "zstd"}, {"BZh91AY"sv, "bzip2"}}};

[[noreturn]] void fail(const std::string& name, int error) {
  throw UserError(fmt::format("Cannot read {}: {}.", name, std::strerror(error)));
}

// Runs in a child process: sends the bytes already read, then the rest, as a pipe cannot be rewound.
[[noreturn]] void feed(std::string_view pending, int from, int to) {
  std::array<char, 1 << 16> buffer;
  for (;;) {
    while (!pending.empty()) {
      const ssize_t written = ::write(to, pending.data(), pending.size());
      if (written < 0) ::_exit(1);
      pending.remove_prefix(written);
    }
    const ssize_t count = ::read(from, buffer.data(), buffer.size());
    if (count <= 0) ::_exit(0);
    pending = {buffer.data(), static_cast<std::size_t>(count)};
  }
}

}  // namespace

// The system's own program unpacks, so that oomless links no compression library.
class Input::Unpacker {
 public:
  explicit Unpacker(const char* program) : program_(program) {}
  Unpacker(const Unpacker&) = delete;
  ~Unpacker() {
    for (const pid_t child : {feeder_, worker_}) {
      if (child > 0 && ::kill(child, SIGKILL) == 0) ::waitpid(child, nullptr, 0);
    }
  }

  // Returns the descriptor of the unpacked bytes.
  int start(const std::string& name, std::string_view head, int source) {
    std::array<int, 2> packed{}, unpacked{};
    if (::pipe2(packed.data(), O_CLOEXEC) != 0) fail(name, errno);
    feeder_ = ::fork();
    if (feeder_ == 0) {
      ::close(packed[0]);
      feed(head, source, packed[1]);
    }
    ::close(packed[1]);
    if (feeder_ < 0 || ::pipe2(unpacked.data(), O_CLOEXEC) != 0) fail(name, errno);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, packed[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, unpacked[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    const std::array<const char*, 3> words{program_, "-dc", nullptr};
    const int error = ::posix_spawnp(&worker_, program_, &actions, nullptr, const_cast<char**>(words.data()), environ);
    posix_spawn_file_actions_destroy(&actions);
    ::close(packed[0]);
    ::close(unpacked[1]);
    if (error == 0) return unpacked[0];
    worker_ = 0;
    ::close(unpacked[0]);
    throw UserError(fmt::format("{} is compressed, and `{}` is not installed. Unpack the file first.", name, program_));
  }

  void require_success(const std::string& name) {
    int status = 0;
    if (worker_ > 0) ::waitpid(std::exchange(worker_, 0), &status, 0);
    if (status != 0) throw UserError(fmt::format("{} is truncated or damaged: {} cannot unpack it.", name, program_));
  }

 private:
  const char* program_;
  pid_t feeder_ = 0, worker_ = 0;
};

Input::Input(std::string name, int descriptor, std::string ahead)
    : name_(std::move(name)), descriptor_(descriptor), ahead_(std::move(ahead)) {}

Input::Input(Input&& other) noexcept
    : name_(std::move(other.name_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      ahead_(std::move(other.ahead_)),
      ahead_used_(other.ahead_used_),
      unpacker_(std::move(other.unpacker_)) {}

Input::~Input() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

Input Input::of_bytes(std::string bytes, std::string name) { return {std::move(name), -1, std::move(bytes)}; }

Input Input::open(const std::string& path) {
  const std::string name = path == "-" ? "standard input" : path;
  const int descriptor = path == "-" ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail(name, errno);
  Input input(name, descriptor, {});
  const std::string_view head = input.peek(8);
  for (const auto& [magic, program] : kCompressors) {
    if (!head.starts_with(magic)) continue;
    input.unpacker_ = std::make_unique<Unpacker>(program);
    const int unpacked = input.unpacker_->start(name, head, input.descriptor_);
    if (input.descriptor_ >= 0) ::close(input.descriptor_);
    input.descriptor_ = unpacked;
    input.ahead_.clear();
    break;
  }
  return input;
}

std::size_t Input::read_descriptor(char* into, std::size_t count) {
  std::size_t done = 0;
  while (done < count && descriptor_ >= 0) {
    const ssize_t got = ::read(descriptor_, into + done, count - done);
    if (got > 0) done += got;
    if (got < 0 && errno != EINTR) fail(name_, errno);
    if (got == 0) {
      ::close(std::exchange(descriptor_, -1));
      if (unpacker_) unpacker_->require_success(name_);
    }
  }
  return done;
}

std::string_view Input::peek(std::size_t count) {
  if (const std::size_t held = ahead_.size(); held - ahead_used_ < count) {
    ahead_.resize(ahead_used_ + count);
    ahead_.resize(held + read_descriptor(ahead_.data() + held, ahead_.size() - held));
  }
  return std::string_view(ahead_).substr(ahead_used_, count);
}

std::size_t Input::read(char* into, std::size_t count) {
  const std::size_t copied = ahead_.copy(into, count, ahead_used_);
  ahead_used_ += copied;
  return copied + read_descriptor(into + copied, count - copied);
}

std::string Input::read_rest() {
  std::string content;
  std::array<char, 1 << 16> buffer;
  while (const std::size_t count = read(buffer.data(), buffer.size())) content.append(buffer.data(), count);
  return content;
}

}  // namespace oomless

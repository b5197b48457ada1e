#include "launch/progress.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "trace/vocabulary.h"

namespace oomless::launch {
namespace {

using trace::format::Activity;

// Once one process has shown enough, the others may be waiting for it for ever.
constexpr std::chrono::seconds kLongestSilence{15};

}  // namespace

Progress::Progress(const std::filesystem::path& trace_file, std::string label, bool visible)
    : label_(std::move(label)), visible_(visible && ::isatty(STDERR_FILENO)) {
  const int file = ::open(trace_file.c_str(), O_RDWR | O_CLOEXEC);
  void* page = ::mmap(nullptr, trace::format::kPage, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  ::close(file);
  if (page == MAP_FAILED) throw UserError(fmt::format("Cannot map {}.", trace_file.string()));
  header_ = static_cast<trace::format::Header*>(page);
  header_->unfinished = 1;
  // An earlier attempt shares the file.
  header_->step = header_->phase = 0;
  for (auto* slots : {&header_->by_user, &header_->by_rank}) std::fill(slots->begin(), slots->end(), Activity::unused);
}

Progress::~Progress() {
  ::munmap(header_, trace::format::kPage);
  if (visible_) std::fputs("\r\033[K", stderr);
}

bool Progress::should_stop() {
  const Clock::time_point now = Clock::now();
  if (const std::uint64_t records = header_->records; records != records_) {
    records_ = records;
    last_record_ = now;
  }
  if (visible_) {
    const std::size_t phase = header_->phase % trace::kPhaseNames.size();
    const std::string where =
        phase ? fmt::format("step {}, {}", header_->step + 1, trace::kPhaseNames[phase]) : "setup";
    fmt::print(stderr, "\r\033[K{}: {} ({} s)", label_, where, (now - started_) / std::chrono::seconds(1));
  }
  const auto any = [&](Activity activity) {
    return std::find(header_->by_user.begin(), header_->by_user.end(), activity) != header_->by_user.end();
  };
  return abandoned() || (any(Activity::halted) && (!any(Activity::running) || now - last_record_ > kLongestSilence));
}

}  // namespace oomless::launch

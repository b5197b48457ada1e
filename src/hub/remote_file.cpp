#include "hub/remote_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <exception>

#include "base/strings.h"

namespace oomless::hub {
namespace {

using std::chrono::seconds;

constexpr int kPartial = 206, kBeyondTheEnd = 416, kTooManyRequests = 429;
constexpr std::array kPassingStatuses{408, kTooManyRequests, 500, 502, 503, 504};
constexpr int kRetries = 5;
constexpr seconds kFirstWait{1}, kLongestUsualWait{8};
// The Hub counts requests in windows of five minutes.
constexpr seconds kLongestAskedWait{600};
// A server that ignores ranges still gives the start of the file, where the headers and the integers usually are.
constexpr Bytes kMostSkipped = 16 * kMiB;

std::optional<Bytes> number_in(std::string_view text) {
  Bytes number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() && number >= 0 ? std::optional(number) : std::nullopt;
}

// The Hub's limit reads `"resolvers";r=0;t=55`: requests left, and seconds until there are more.
std::optional<seconds> wait_asked_in(const ResponseHead& head) {
  int left = 0, until_more = 0;
  const std::string limit = header(head.headers, "ratelimit");
  const bool limited = head.status == kTooManyRequests &&
                       std::sscanf(limit.c_str(), "%*[^;]; r = %9d ; t = %9d", &left, &until_more) == 2 && left == 0;
  const auto asked = number_in(limited ? std::to_string(until_more) : header(head.headers, "retry-after"));
  // One more, as the server rounds.
  return asked ? std::optional(seconds(std::min<Bytes>(*asked, 1 << 30) + 1)) : std::nullopt;
}

// Where an answer's body starts in the file, and the file's size. Content-Range reads "bytes 0-99/4096".
struct Extent {
  std::optional<Bytes> start, file_size;
};

Extent extent_of(const ResponseHead& head) {
  if (head.status == kOk) return {0, number_in(header(head.headers, "content-length"))};
  const std::string text = header(head.headers, "content-range");
  std::string_view range = text;
  if (!consume(range, "bytes ")) return {};
  return {number_in(range.substr(0, range.find('-'))), number_in(range.substr(range.find('/') + 1))};
}

}  // namespace

RemoteFile::RemoteFile(Transport& transport, Request request, std::optional<Bytes> expected_size)
    : transport_(transport), request_(std::move(request)), size_(expected_size) {
  std::erase_if(request_.headers, [](const auto& entry) {
    return is_one_of(entry.first, {"range", "accept-encoding"});
  });
  request_.headers.emplace_back("accept-encoding", "identity");
}

std::string RemoteFile::read(Bytes offset, Bytes count) {
  std::string content;
  const auto missing = [&] { return (size_ ? std::min(count, *size_ - offset) : count) - std::ssize(content); };
  for (int failures = 0; missing() > 0;) {
    const Bytes held = std::ssize(content);
    const std::optional<Failure> failure = try_reading(offset + held, missing(), content);
    if (std::ssize(content) > held) failures = 0;
    if (!failure || missing() <= 0) continue;
    if (++failures > kRetries) {
      if (!has_answered_) throw Unreachable(failure->reason);
      throw KeptFailing(fmt::format("{} tries failed, the last with {}", failures, failure->reason));
    }
    const seconds wait = failure->wait.value_or(std::min(kFirstWait * (1 << (failures - 1)), kLongestUsualWait));
    if (wait > kLongestAskedWait) {
      throw KeptFailing(fmt::format("it answered with {}, and asks for a wait of {} minutes", failure->reason,
                                    std::chrono::round<std::chrono::minutes>(wait).count()));
    }
    transport_.wait(wait);
  }
  return content;
}

std::optional<RemoteFile::Failure> RemoteFile::try_reading(Bytes offset, Bytes count, std::string& content) {
  Request ranged = request_;
  ranged.headers.emplace_back("range", fmt::format("bytes={}-{}", offset, offset + count - 1));
  std::optional<Failure> failure;
  std::exception_ptr thrown;  // must not pass through libcurl
  bool whole_file = false;
  Bytes to_skip = 0, to_take = count;
  const auto on_head = [&](const ResponseHead& head) {
    has_answered_ = true;
    try {
      failure = failure_in(head, offset);
    } catch (const std::runtime_error&) {
      thrown = std::current_exception();
    }
    if (failure || thrown || head.status == kBeyondTheEnd) return false;
    whole_file = head.status == kOk;
    to_skip = whole_file ? offset : 0;
    return true;
  };
  const auto on_body = [&](std::string_view bytes) {
    const Bytes skipped = std::min<Bytes>(to_skip, std::ssize(bytes));
    const std::string_view taken = bytes.substr(skipped, to_take);
    content.append(taken);
    to_skip -= skipped;
    to_take -= std::ssize(taken);
    // A range that is read to its end leaves the connection open for the next.
    return whole_file ? to_take > 0 : taken.size() == bytes.size();
  };
  try {
    transport_.fetch(ranged, {on_head, on_body});
  } catch (const NoTransport&) {
    throw;
  } catch (const Unreachable& error) {
    return Failure{has_answered_ ? fmt::format("a broken connection ({})", error.what()) : error.what(), kFirstWait};
  }
  if (thrown) std::rethrow_exception(thrown);
  return failure || to_take < count ? failure : Failure{"an empty answer"};
}

std::optional<RemoteFile::Failure> RemoteFile::failure_in(const ResponseHead& head, Bytes offset) {
  if (std::ranges::count(kPassingStatuses, head.status)) {
    return Failure{fmt::format("status {}", head.status), wait_asked_in(head)};
  }
  if (head.status == kBeyondTheEnd && offset == 0 && !size_) {
    size_ = 0;
    return std::nullopt;
  }
  if (head.status != kOk && head.status != kPartial) throw Refused(head);
  const auto [start, file_size] = extent_of(head);
  if (head.status == kPartial && start != offset) return Failure{"another range than was asked for"};
  if (size_ && file_size && file_size != size_) {
    return Failure{fmt::format("a file of {} bytes instead of {}", format_count(*file_size), format_count(*size_))};
  }
  // Without a size, nothing tells the file from a proxy's page. Only a server's first answer is trusted to show that
  // it has no ranges.
  if (!file_size && head.status == kOk && has_sent_ranges_) return Failure{"an answer of unknown length"};
  if (!file_size && (head.status == kOk || !size_)) throw NoRanges();
  if (head.status == kOk && offset > kMostSkipped) {
    if (has_sent_ranges_) return Failure{"the whole file instead of a range"};
    throw NoRanges();
  }
  has_sent_ranges_ = has_sent_ranges_ || head.status == kPartial;
  if (file_size) size_ = file_size;
  return std::nullopt;
}

}  // namespace oomless::hub

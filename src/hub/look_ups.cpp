#include "hub/look_ups.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "base/text.h"
#include "hub/outline.h"
#include "hub/remote_file.h"

namespace oomless::hub {
namespace {

constexpr const char* kOutline = "x-oomless-outline";
constexpr std::size_t kMostNotes = 20;
constexpr int kNoContent = 204, kForbidden = 403, kNotFound = 404, kBadGateway = 502;
constexpr Bytes kFirstLook = 16 * kKiB, kLargeDownload = 64 * kMiB;

bool take_prefix(std::string& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.erase(0, prefix.size());
  return true;
}

// Xet's own protocol would go round the gateway.
void drop_connection_headers(Headers& headers) {
  constexpr std::array kNames{"host", "connection", "keep-alive", "transfer-encoding", "expect", "upgrade", kOutline};
  std::erase_if(headers, [&](const auto& entry) {
    return std::ranges::find(kNames, entry.first) != kNames.end() || entry.first.starts_with("x-xet");
  });
}

bool is_read_only(const Request& request) {
  if (request.method == "GET" || request.method == "HEAD") return true;
  // api/TYPE/OWNER/NAME/paths-info/REVISION is a query, though it is posted.
  const std::string_view url = request.url, query = url.substr(0, url.rfind('/'));
  return request.method == "POST" && url.find_first_of("?#") == std::string::npos &&
         url.find("..") == std::string::npos && url.find("/api/") != std::string::npos &&
         query.ends_with("/paths-info");
}

// These two go into the report, so they leave out a password or a signature.
std::string origin_of(std::string_view url) {
  const std::size_t scheme_end = std::min(url.find("//"), url.size()),
                    host_start = std::min(scheme_end + 2, url.size());
  const std::string_view authority = url.substr(host_start, url.find_first_of("/?#", host_start) - host_start);
  return printable(url.substr(0, host_start)) + printable(authority.substr(authority.rfind('@') + 1));
}

std::string file_name_of(std::string_view url) { return printable(base_name(url.substr(0, url.find_first_of("?#")))); }

void send_text(Response& response, int status, const std::string& text) {
  response.send_whole({status, {{"x-error-message", text}}}, text);
}

std::optional<std::vector<Piece>> read_outline(RemoteFile& file) {
  const std::string start = file.read(0, kFirstLook);
  return outline_of(file.size().value_or(0), [&](Bytes offset, Bytes size) {
    const std::string held = offset < std::ssize(start) ? start.substr(offset, size) : "";
    return held + file.read(offset + std::ssize(held), size - std::ssize(held));
  });
}

}  // namespace

void LookUps::answer(Request request, int socket) {
  Response response(socket, request);
  if (request.url == "/note") {
    note(printable(request.body));
    return send_text(response, kOk, "");
  }
  if (take_prefix(request.url, "/hub/")) {
    request.url = hub_ + "/" + request.url;
  } else if (!take_prefix(request.url, "/fetch/")) {
    return send_text(response, kNotFound, "oomless's gateway has no such address");
  }
  if (!is_read_only(request)) {
    note(fmt::format("A request that would change something at {} was not sent.", origin_of(request.url)));
    return send_text(response, kForbidden, "oomless lets only read-only look-ups leave a dry run");
  }
  const std::string size = header(request.headers, kOutline);
  drop_connection_headers(request.headers);
  std::erase_if(request.headers, [](const auto& entry) { return entry.first == "content-length"; });
  try {
    if (size.empty()) return relay(request, response);
    send_outline(request, is_digit(size[0]) ? std::optional<Bytes>(std::atoll(size.c_str())) : std::nullopt, response);
  } catch (const Unreachable& error) {
    // Closing without an answer is what makes clients fall back on their cache.
    note(fmt::format("{} could not be reached: {}.", origin_of(request.url), error.what()));
  }
}

// Failures pass through as they are, so the client's own retries apply.
void LookUps::relay(const Request& request, Response& response) {
  const auto pass_head = [&](ResponseHead head) {
    drop_connection_headers(head.headers);
    for (auto& [name, value] : head.headers) {
      const std::size_t next_page = name == "link" ? value.find(hub_) : std::string::npos;
      if (next_page != std::string::npos) value.replace(next_page, hub_.size(), own_address_ + "/hub");
    }
    return response.send_head(head);
  };
  client_.fetch(request, {pass_head, [&](std::string_view bytes) { return response.send_body(bytes); }});
  response.finish();
}

void LookUps::send_outline(const Request& request, std::optional<Bytes> expected_size, Response& response) {
  RemoteFile file(client_, request, expected_size);
  const std::string name = file_name_of(request.url), server = origin_of(request.url);
  const auto head = [&](int status) {
    return ResponseHead{status, {{kOutline, file.size() ? std::to_string(*file.size()) : "unknown"}}};
  };
  try {
    if (const auto pieces = read_outline(file)) {
      std::string body;
      for (const Piece& piece : *pieces) {
        body += fmt::format("{} {}\n{}", piece.offset, piece.content.size(), piece.content);
      }
      spared_ += file.size().value_or(0);
      return response.send_whole(head(kOk), body);
    }
    if (const Bytes size = file.size().value_or(0); size >= kLargeDownload) {
      note(fmt::format("{} ({}) was downloaded whole, as oomless does not know its format.", name, format_bytes(size)));
    }
  } catch (const NoRanges&) {
    note(fmt::format("{} was downloaded whole, as {} does not send parts of files.", name, server));
  } catch (const Refused& refusal) {
    return response.send_whole({refusal.head.status}, "");
  } catch (const KeptFailing& failure) {
    return response.send_whole(
        head(kBadGateway),
        fmt::format("No verdict: {} did not deliver {}: {}. This is no fault of the script. Try again later, or "
                    "download the model first.",
                    server, name, failure.what()));
  }
  response.send_head(head(kNoContent));
}

void LookUps::note(std::string sentence) {
  const std::lock_guard guard(lock_);
  if (notes_.size() < kMostNotes) notes_.insert(std::move(sentence));
}

std::vector<std::string> LookUps::remarks() const {
  const std::lock_guard guard(lock_);
  std::vector<std::string> remarks(notes_.begin(), notes_.end());
  if (spared_)
    remarks.push_back(fmt::format("Only the headers of {} of weights were downloaded.", format_bytes(spared_.load())));
  return remarks;
}

}  // namespace oomless::hub

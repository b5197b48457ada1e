#include "hub/look_ups.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "hub/outline.h"

namespace oomless::hub {
namespace {

constexpr const char* kOutline = "x-oomless-outline";
constexpr std::size_t kMostNotes = 20;
constexpr int kOk = 200, kPartial = 206, kForbidden = 403, kNotFound = 404;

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

std::string_view origin_of(std::string_view url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

void send_text(int socket, int status, const std::string& text) {
  send_head(socket, {status, {{"content-length", std::to_string(text.size())}, {"x-error-message", text}}});
  send_bytes(socket, text);
}

}  // namespace

void LookUps::answer(Request request, int socket) {
  if (request.url == "/note") {
    note(printable(request.body));
    return send_text(socket, kOk, "");
  }
  if (take_prefix(request.url, "/hub/")) {
    request.url = hub_ + "/" + request.url;
  } else if (!take_prefix(request.url, "/fetch/")) {
    return send_text(socket, kNotFound, "oomless's gateway has no such address");
  }
  if (!is_read_only(request)) {
    note(fmt::format("A request that would change something at {} was not sent.", printable(origin_of(request.url))));
    return send_text(socket, kForbidden, "oomless lets only read-only look-ups leave a dry run");
  }
  const bool wants_outline = !header(request.headers, kOutline).empty();
  drop_connection_headers(request.headers);
  std::erase_if(request.headers, [](const auto& entry) { return entry.first == "content-length"; });
  try {
    if (!wants_outline || !send_outline(request, socket)) relay(request, socket);
  } catch (const Unreachable& error) {
    // Closing without an answer is what makes clients fall back on their cache.
    note(fmt::format("{} could not be reached: {}.", printable(origin_of(request.url)), error.what()));
  }
}

void LookUps::relay(const Request& request, int socket) {
  const auto pass_head = [&](ResponseHead head) {
    drop_connection_headers(head.headers);
    for (auto& [name, value] : head.headers) {
      const std::size_t next_page = name == "link" ? value.find(hub_) : std::string::npos;
      if (next_page != std::string::npos) value.replace(next_page, hub_.size(), own_address_ + "/hub");
    }
    return send_head(socket, head);
  };
  client_.fetch(request, {pass_head, [&](std::string_view bytes) { return send_bytes(socket, bytes); }});
}

bool LookUps::send_outline(const Request& request, int socket) {
  Bytes file_size = 0;
  const RangeReader read = [&](Bytes offset, Bytes size) {
    Request ranged{"GET", request.url, {{"range", fmt::format("bytes={}-{}", offset, offset + size - 1)}}};
    for (const char* name : {"authorization", "user-agent"})
      ranged.headers.emplace_back(name, header(request.headers, name));
    bool partial = false;
    const auto on_head = [&](const ResponseHead& head) {
      partial = head.status == kPartial;
      // A server that ignores ranges still gives the start.
      if (!partial && (head.status != kOk || offset != 0)) return false;
      const std::string total = header(head.headers, partial ? "content-range" : "content-length");
      file_size = std::atoll(total.c_str() + (total.rfind('/') + 1));
      return true;
    };
    std::string content;
    const auto on_body = [&](std::string_view bytes) {
      content.append(bytes.substr(0, size - content.size()));
      return partial || static_cast<Bytes>(content.size()) < size;
    };
    client_.fetch(ranged, {on_head, on_body});
    return content;
  };
  constexpr Bytes kFirstLook = 16 * kKiB;
  const std::string start = read(0, kFirstLook);
  if (file_size <= 0) return false;
  const auto pieces = outline_of(file_size, [&](Bytes offset, Bytes size) {
    return offset + size <= static_cast<Bytes>(start.size()) ? start.substr(offset, size) : read(offset, size);
  });
  if (!pieces) return false;

  std::string body;
  for (const Piece& piece : *pieces)
    body += fmt::format("{} {}\n{}", piece.offset, piece.content.size(), piece.content);
  {
    const std::lock_guard guard(lock_);
    spared_ += file_size;
  }
  send_head(socket, {kOk, {{kOutline, std::to_string(file_size)}, {"content-length", std::to_string(body.size())}}});
  send_bytes(socket, body);
  return true;
}

void LookUps::note(std::string sentence) {
  const std::lock_guard guard(lock_);
  if (notes_.size() < kMostNotes) notes_.insert(std::move(sentence));
}

std::vector<std::string> LookUps::remarks() const {
  const std::lock_guard guard(lock_);
  std::vector<std::string> remarks(notes_.begin(), notes_.end());
  if (spared_)
    remarks.push_back(fmt::format("Only the headers of {} of weights were downloaded.", format_bytes(spared_)));
  return remarks;
}

}  // namespace oomless::hub

#include "hub/http.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace oomless::hub {
namespace {

constexpr std::size_t kLargestRequest = 1 << 20;

std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first);
}

bool receive_more(int socket, std::string& received) {
  std::array<char, 1 << 14> buffer;
  const ssize_t count = ::recv(socket, buffer.data(), buffer.size(), 0);
  if (count > 0) received.append(buffer.data(), count);
  return count > 0 && received.size() <= kLargestRequest;
}

}  // namespace

std::string header(const Headers& headers, std::string_view name) {
  const auto found = std::ranges::find(headers, name, &Headers::value_type::first);
  return found == headers.end() ? "" : found->second;
}

void parse_header(std::string_view line, Headers& headers) {
  const std::size_t colon = line.find(':');
  if (colon == std::string_view::npos) return;
  std::string name(trimmed(line.substr(0, colon)));
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  headers.emplace_back(std::move(name), trimmed(line.substr(colon + 1)));
}

std::optional<Request> read_request(int socket) {
  constexpr std::string_view kHeadEnd = "\r\n\r\n";
  std::string received;
  while (received.find(kHeadEnd) == std::string::npos) {
    if (!receive_more(socket, received)) return std::nullopt;
  }
  const std::size_t head_size = received.find(kHeadEnd);
  std::istringstream head(received.substr(0, head_size));
  Request request;
  if (!(head >> request.method >> request.url)) return std::nullopt;
  for (std::string line; std::getline(head, line);) parse_header(line, request.headers);

  request.body = received.substr(head_size + kHeadEnd.size());
  const std::size_t body_size = std::strtoull(header(request.headers, "content-length").c_str(), nullptr, 10);
  while (request.body.size() < body_size && receive_more(socket, request.body)) {
  }
  return request;
}

bool send_bytes(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) bytes.remove_prefix(sent);
  }
  return true;
}

bool send_head(int socket, const ResponseHead& head) {
  std::string text = fmt::format("HTTP/1.1 {} {}\r\n", head.status, head.status < 400 ? "OK" : "Error");
  for (const auto& [name, value] : head.headers) text += fmt::format("{}: {}\r\n", name, value);
  return send_bytes(socket, text + "connection: close\r\n\r\n");
}

}  // namespace oomless::hub

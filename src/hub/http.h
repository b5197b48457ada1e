#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace oomless::hub {

using Headers = std::vector<std::pair<std::string, std::string>>;  // names in lower case

struct Request {
  std::string method, url;
  Headers headers;
  std::string body;
};

struct ResponseHead {
  int status = 0;
  Headers headers;
};

std::string header(const Headers& headers, std::string_view name);  // "" if absent
// Adds a "Name: value" line; ignores any other.
void parse_header(std::string_view line, Headers& headers);

// Nothing if the peer sent no whole request.
std::optional<Request> read_request(int socket);
bool send_head(int socket, const ResponseHead& head);
bool send_bytes(int socket, std::string_view bytes);

}  // namespace oomless::hub

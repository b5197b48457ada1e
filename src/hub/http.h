// The gateway's side of a connection: one request, one response.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace oomless::hub {

constexpr int kOk = 200;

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
void add_header(Headers& headers, std::string_view name, std::string_view value);

// Nothing if the peer sent no whole, well-formed request.
std::optional<Request> read_request(int socket);

// The sending functions return false once the peer has gone.
class Response {
 public:
  Response(int socket, const Request& request) : socket_(socket), head_only_(request.method == "HEAD") {}

  // A body of no stated length goes in chunks, so that the peer can tell a broken one from a whole one.
  bool send_head(const ResponseHead& head);
  bool send_body(std::string_view bytes);
  // Says that the body is whole.
  void finish();
  void send_whole(ResponseHead head, std::string_view body);

 private:
  const int socket_;
  const bool head_only_;
  bool chunked_ = false;
};

}  // namespace oomless::hub

// Tells oomless which connections were refused.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <optional>

#include "launch/preload/raw.h"

namespace oomless::preload {

struct Endpoint {
  in6_addr address;  // an IPv4 address is mapped
  unsigned port;

  static std::optional<Endpoint> of(const sockaddr* address, socklen_t size);
};

// Both keep errno.
void note_refused(const sockaddr* address, socklen_t size);
void note_server(int socket);

}  // namespace oomless::preload

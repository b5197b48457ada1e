#include "launch/preload/network_log.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <unistd.h>

namespace oomless::preload {
namespace {

constexpr int kMappedPrefix = 12;

void log_line(const char* log, const Path& line) {
  const int error = errno;
  const Path text(line, "\n");
  const int descriptor = raw(SYS_open, Path(sandbox_folder(), layout::kNetwork, log).c_str(),
                             O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  raw(SYS_write, descriptor, text.c_str(), text.view().size());
  close_quietly(descriptor);
  errno = error;
}

bool is_this_host(std::string_view name) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  return ::gethostname(host.data(), HOST_NAME_MAX) == 0 && name == host.data();
}

}  // namespace

std::optional<Endpoint> Endpoint::of(const sockaddr* address, socklen_t size) {
  if (address && size >= offsetof(sockaddr_in6, sin6_scope_id) && address->sa_family == AF_INET6) {
    const auto* six = reinterpret_cast<const sockaddr_in6*>(address);
    return Endpoint{six->sin6_addr, ntohs(six->sin6_port)};
  }
  if (!address || size < sizeof(sockaddr_in) || address->sa_family != AF_INET) return std::nullopt;
  const auto* four = reinterpret_cast<const sockaddr_in*>(address);
  Endpoint endpoint{{}, ntohs(four->sin_port)};
  endpoint.address.s6_addr32[2] = htonl(0xffff);
  endpoint.address.s6_addr32[3] = four->sin_addr.s_addr;
  return endpoint;
}

void note_refused(const sockaddr* address, socklen_t size) {
  const auto endpoint = Endpoint::of(address, size);
  if (!endpoint) return;
  std::array<char, INET6_ADDRSTRLEN> text{};
  const bool mapped = IN6_IS_ADDR_V4MAPPED(&endpoint->address);
  ::inet_ntop(mapped ? AF_INET : AF_INET6, endpoint->address.s6_addr + (mapped ? kMappedPrefix : 0), text.data(),
              text.size());
  log_line(layout::kRefusedLog, Path(text.data(), ":", endpoint->port));
}

void note_server(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  if (raw(SYS_getsockname, socket, &address, &size) != 0) return;
  if (const auto endpoint = Endpoint::of(reinterpret_cast<sockaddr*>(&address), size)) {
    log_line(layout::kServedLog, Path(endpoint->port));
  }
}

// No name server can be reached, and launchers meet at the machine's own name.
REPLACE(int, getaddrinfo, const char* name, const char* service, const addrinfo* hints, addrinfo** found) {
  if (name && is_this_host(name)) name = hints && hints->ai_family == AF_INET6 ? "::1" : "127.0.0.1";
  const int error = NEXT(getaddrinfo)(name, service, hints, found);
  if (name && error == EAI_AGAIN) log_line(layout::kRefusedLog, Path(name));
  return error;
}

// Gives the number, as for an address that has no name.
REPLACE(int, getnameinfo, const sockaddr* address, socklen_t size, char* host, socklen_t host_size, char* service,
        socklen_t service_size, int flags) {
  const auto next = NEXT(getnameinfo);
  const int error = next(address, size, host, host_size, service, service_size, flags);
  return error == EAI_AGAIN ? next(address, size, host, host_size, service, service_size, flags | NI_NUMERICHOST)
                            : error;
}

}  // namespace oomless::preload

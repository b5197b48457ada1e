// Without a network namespace, a connection is allowed only to a socket that a process of the run has made.
#include <ifaddrs.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <functional>

#include "launch/preload/network_log.h"
#include "launch/preload/redirect/layer.h"

namespace oomless::preload {
namespace {

constexpr socklen_t kNameOffset = offsetof(sockaddr_un, sun_path);

template <typename... Parts>
Path record(const Parts&... parts) {
  return Path(sandbox_folder(), layout::kNetwork, "/", parts...);
}

void claim(const Path& entry) { close_quietly(raw(SYS_open, entry.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)); }

ino_t inode_of(int socket) {
  struct stat status {};
  raw(SYS_fstat, socket, &status);
  return status.st_ino;
}

unsigned long hash_of(std::string_view text) { return std::hash<std::string_view>()(text); }

bool is_this_machine(const in6_addr& address) {
  if (IN6_IS_ADDR_LOOPBACK(&address) || IN6_IS_ADDR_UNSPECIFIED(&address)) return true;
  if (IN6_IS_ADDR_V4MAPPED(&address) && (address.s6_addr[12] == IN_LOOPBACKNET || !address.s6_addr32[3])) return true;
  ifaddrs* interfaces = nullptr;
  if (::getifaddrs(&interfaces) != 0) return false;
  bool found = false;
  for (const ifaddrs* entry = interfaces; entry; entry = entry->ifa_next) {
    const auto own = Endpoint::of(entry->ifa_addr, sizeof(sockaddr_in6));
    found |= own && IN6_ARE_ADDR_EQUAL(&own->address, &address);
  }
  ::freeifaddrs(interfaces);
  return found;
}

// True if the port has a server, and all its servers are the run's.
bool is_own_port(bool stream, unsigned port) {
  constexpr unsigned kListening = 0x0a;
  int own = 0, foreign = 0;
  for (const char* version : {"", "6"}) {
    FILE* table = std::fopen(Path("/proc/net/", stream ? "tcp" : "udp", version).c_str(), "re");
    if (!table) continue;
    for (std::array<char, 512> line; std::fgets(line.data(), line.size(), table);) {
      unsigned bound = 0, state = 0;
      unsigned long inode = 0;
      if (std::sscanf(line.data(), "%*s %*[^:]:%x %*s %x %*s %*s %*s %*s %*s %lu", &bound, &state, &inode) != 3)
        continue;
      if (bound == port && (!stream || state == kListening)) ++(mode_of(record(inode)) ? own : foreign);
    }
    std::fclose(table);
  }
  return own && !foreign;
}

// An address as the kernel is to get it.
class Address {
 public:
  Address(const sockaddr* address, socklen_t size) : address_(address), size_(size) {}
  ~Address() {
    if (folder_ >= 0) close_quietly(folder_);
  }
  Address(const Address&) = delete;
  Address& operator=(const Address&) = delete;

  [[nodiscard]] const sockaddr* get() const { return address_; }
  [[nodiscard]] socklen_t size() const { return size_; }
  [[nodiscard]] bool is_unix() const { return address_ && size_ > kNameOffset && address_->sa_family == AF_UNIX; }
  [[nodiscard]] bool is_abstract() const { return is_unix() && !name()[0]; }
  [[nodiscard]] std::string_view name() const {
    return {reinterpret_cast<const sockaddr_un*>(address_)->sun_path, size_ - kNameOffset};
  }

  // A socket's path must be short, so it goes by a descriptor of its folder in the layer.
  bool move_to(const char* real) {
    folder_ = raw(SYS_open, Path(real).drop_last_component().c_str(), O_PATH | O_CLOEXEC);
    const Path path("/proc/self/fd/", folder_, std::strrchr(real, '/'));
    if (path.view().size() >= sizeof moved_.sun_path) return fail(ENAMETOOLONG) == 0;
    size_ = kNameOffset + path.view().copy(moved_.sun_path, sizeof moved_.sun_path) + 1;
    address_ = reinterpret_cast<const sockaddr*>(&moved_);
    return true;
  }

  bool allow_as_destination(int socket) {
    if (!address_ || size_ < sizeof(sa_family_t)) return true;
    if (is_unix() && !is_abstract()) {
      Place place;
      if (!locate_existing(AT_FDCWD, Path(name()).c_str(), Links::kFollow, place)) return false;
      if (place.upper || place.name.is_within(sandbox_folder())) return move_to(place.for_writing().c_str());
    } else if (is_allowed(socket)) {
      return true;
    }
    note_refused(address_, size_);
    return fail(ECONNREFUSED) == 0;
  }

 private:
  [[nodiscard]] bool is_allowed(int socket) const {
    if (is_abstract()) return mode_of(record("abstract-", hash_of(name())));
    const auto endpoint = Endpoint::of(address_, size_);
    if (!endpoint) return address_->sa_family == AF_NETLINK;
    int type = 0;
    socklen_t type_size = sizeof type;
    ::getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &type_size);
    return is_this_machine(endpoint->address) && is_own_port(type == SOCK_STREAM, endpoint->port);
  }

  const sockaddr* address_;
  socklen_t size_;
  int folder_ = -1;
  sockaddr_un moved_{AF_UNIX, {}};
};

}  // namespace

REPLACE(int, socket, int family, int type, int protocol) {
  const int kind = type & ~(SOCK_CLOEXEC | SOCK_NONBLOCK);
  const bool internet = (family == AF_INET || family == AF_INET6) && (kind == SOCK_STREAM || kind == SOCK_DGRAM);
  if (!internet && family != AF_UNIX && family != AF_NETLINK) return fail(EACCES);
  const int socket = raw(SYS_socket, family, type, protocol);
  if (socket >= 0 && internet && kind == SOCK_DGRAM) claim(record(inode_of(socket)));
  return socket;
}

REPLACE(int, bind, int socket, const sockaddr* given, socklen_t size) {
  Address address(given, size);
  if (address.is_unix() && !address.is_abstract()) {
    const Path name(address.name());
    const int result = creating(AT_FDCWD, name.c_str(), [&](const char* real) {
      return address.move_to(real) ? raw(SYS_bind, socket, address.get(), address.size()) : -1;
    });
    if (result == 0) raw(SYS_symlink, name.c_str(), record("name-", inode_of(socket)).c_str());
    return result != 0 && errno == EEXIST ? fail(EADDRINUSE) : result;
  }
  if (raw(SYS_bind, socket, given, size) != 0) return -1;
  if (address.is_abstract()) claim(record("abstract-", hash_of(address.name())));
  return 0;
}

REPLACE(int, listen, int socket, int backlog) {
  claim(record(inode_of(socket)));
  const int result = raw(SYS_listen, socket, backlog);
  if (result == 0) note_server(socket);
  return result;
}

REPLACE(int, getsockname, int socket, sockaddr* address, socklen_t* size) {
  const socklen_t capacity = *size;
  if (raw(SYS_getsockname, socket, address, size) != 0) return -1;
  Path name;
  if (capacity < sizeof(sockaddr_un) || address->sa_family != AF_UNIX) return 0;
  if (!name.read_link(record("name-", inode_of(socket)).c_str())) return 0;
  sockaddr_un given{AF_UNIX, {}};
  *size = std::min(sizeof given, kNameOffset + name.view().copy(given.sun_path, sizeof given.sun_path) + 1);
  std::memcpy(address, &given, sizeof given);
  return 0;
}

REPLACE(int, connect, int socket, const sockaddr* given, socklen_t size) {
  Address address(given, size);
  const bool disconnects = given && size >= sizeof(sa_family_t) && given->sa_family == AF_UNSPEC;
  return disconnects || address.allow_as_destination(socket) ? raw(SYS_connect, socket, address.get(), address.size())
                                                             : -1;
}

REPLACE(ssize_t, sendto, int socket, const void* data, std::size_t data_size, int flags, const sockaddr* given,
        socklen_t size) {
  Address address(given, size);
  if (!address.allow_as_destination(socket)) return -1;
  return NEXT(sendto)(socket, data, data_size, flags, address.get(), address.size());
}

REPLACE(ssize_t, sendmsg, int socket, const msghdr* given, int flags) {
  Address address(static_cast<const sockaddr*>(given->msg_name), given->msg_namelen);
  if (!address.allow_as_destination(socket)) return -1;
  msghdr message = *given;
  message.msg_name = const_cast<sockaddr*>(address.get());
  message.msg_namelen = address.size();
  return NEXT(sendmsg)(socket, &message, flags);
}

REPLACE(int, sendmmsg, int socket, mmsghdr* messages, unsigned count, int flags) {
  for (unsigned index = 0; index < count; ++index) {
    const ssize_t sent = own_sendmsg(socket, &messages[index].msg_hdr, flags);
    if (sent < 0) return index ? static_cast<int>(index) : -1;
    messages[index].msg_len = sent;
  }
  return static_cast<int>(count);
}

}  // namespace oomless::preload

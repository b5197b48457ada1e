#include "hub/client.h"

#include <dlfcn.h>

#include <cstdlib>
#include <sstream>

namespace oomless::hub {
namespace {

// From curl.h; libcurl never changes these numbers.
enum Option : int {
  kLowSpeedLimit = 19,
  kLowSpeedTime = 20,
  kNoProgress = 43,
  kNoBody = 44,
  kFollowLocation = 52,
  kMaxRedirects = 68,
  kConnectTimeout = 78,
  kNoSignal = 99,
  kProtocols = 181,
  kRedirectProtocols = 182,
  kWriteData = 10001,
  kUrl = 10002,
  kPostFields = 10015,
  kHttpHeader = 10023,
  kHeaderData = 10029,
  kProgressData = 10057,
  kCaInfo = 10065,
  kWriteFunction = 20011,
  kHeaderFunction = 20079,
  kProgressFunction = 20219
};
constexpr long kHttpAndHttps = 3, kPatienceSeconds = 300, kConnectSeconds = 20, kMostRedirects = 10;

void* open_libcurl() {
  std::vector<std::string> names{"libcurl.so.4", "libcurl-gnutls.so.4"};
  // Images that are built on conda often have no other.
  const char* search_path = std::getenv("PATH");
  std::istringstream folders(search_path ? search_path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (folder.starts_with('/')) names.push_back(folder + "/../lib/libcurl.so.4");
  }
  for (const std::string& name : names) {
    if (void* library = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw Unreachable("libcurl is not installed (Debian's package is libcurl4)");
}

struct Curl {
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(library, name));
  }

  void* library = open_libcurl();
  int initialised = find<int(long)>("curl_global_init")(3);
  void* (*create)() = find<void*()>("curl_easy_init");
  void (*reset)(void*) = find<void(void*)>("curl_easy_reset");
  void (*destroy)(void*) = find<void(void*)>("curl_easy_cleanup");
  int (*set)(void*, int, ...) = find<int(void*, int, ...)>("curl_easy_setopt");
  int (*perform)(void*) = find<int(void*)>("curl_easy_perform");
  const char* (*describe)(int) = find<const char*(int)>("curl_easy_strerror");
  void* (*append)(void*, const char*) = find<void*(void*, const char*)>("curl_slist_append");
  void (*free_list)(void*) = find<void(void*)>("curl_slist_free_all");
};

const Curl& curl() {
  static const Curl loaded;
  return loaded;
}

struct Transfer {
  const Receiver& receiver;
  const std::atomic<bool>& cancelled;
  ResponseHead head;
  Headers earlier;
  bool head_delivered = false, ended_early = false;

  bool deliver_head() {
    if (std::exchange(head_delivered, true)) return true;
    for (const auto& [name, value] : earlier) {
      if (name.starts_with("x-") && header(head.headers, name).empty()) head.headers.emplace_back(name, value);
    }
    return receiver.head(head);
  }

  static std::size_t on_header(const char* text, std::size_t, std::size_t size, Transfer* self) {
    const std::string line(text, size);
    if (line.starts_with("HTTP/")) {
      self->earlier.insert(self->earlier.end(), self->head.headers.begin(), self->head.headers.end());
      self->head = {std::atoi(line.c_str() + line.find(' ') + 1), {}};
    } else {
      parse_header(line, self->head.headers);
    }
    return size;
  }

  static std::size_t on_body(const char* bytes, std::size_t, std::size_t size, Transfer* self) {
    self->ended_early = !self->deliver_head() || !self->receiver.body({bytes, size});
    return self->ended_early ? 0 : size;
  }

  static int on_progress(Transfer* self, long, long, long, long) { return self->cancelled; }
};

void configure(void* handle, const Request& request, Transfer& transfer) {
  const auto set = [&](Option option, auto value) { curl().set(handle, option, value); };
  set(kUrl, request.url.c_str());
  set(kNoBody, long{request.method == "HEAD"});
  if (request.method == "POST") set(kPostFields, request.body.c_str());
  for (const Option option : {kFollowLocation, kNoSignal, kLowSpeedLimit}) set(option, 1L);
  for (const Option option : {kProtocols, kRedirectProtocols}) set(option, kHttpAndHttps);
  set(kMaxRedirects, kMostRedirects);
  set(kConnectTimeout, kConnectSeconds);
  set(kLowSpeedTime, kPatienceSeconds);
  set(kNoProgress, 0L);
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (const char* bundle = std::getenv(variable); bundle && *bundle) set(kCaInfo, bundle);
  }
  set(kHeaderFunction, &Transfer::on_header);
  set(kWriteFunction, &Transfer::on_body);
  set(kProgressFunction, &Transfer::on_progress);
  for (const Option option : {kHeaderData, kWriteData, kProgressData}) set(option, &transfer);
}

}  // namespace

Client::~Client() {
  for (void* handle : idle_handles_) curl().destroy(handle);
}

void* Client::take_handle() {
  const std::lock_guard guard(lock_);
  if (idle_handles_.empty()) return curl().create();
  void* handle = idle_handles_.back();
  idle_handles_.pop_back();
  return handle;
}

void Client::fetch(const Request& request, const Receiver& receiver) {
  void* handle = take_handle();
  Transfer transfer{receiver, cancelled_};
  configure(handle, request, transfer);
  void* lines = nullptr;
  for (const auto& [name, value] : request.headers) {
    lines = curl().append(lines, std::string(name).append(": ").append(value).c_str());
  }
  curl().set(handle, kHttpHeader, lines);
  const int error = curl().perform(handle);
  curl().reset(handle);
  curl().free_list(lines);
  {
    const std::lock_guard guard(lock_);
    idle_handles_.push_back(handle);
  }
  if (error && !transfer.ended_early) throw Unreachable(curl().describe(error));
  transfer.deliver_head();
}

}  // namespace oomless::hub

// Requests to the outside, through the machine's libcurl. It is loaded at the first request, so that oomless runs
// without it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <stdexcept>

#include "hub/http.h"

namespace oomless::hub {

class Unreachable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Either may return false to end the transfer early.
struct Receiver {
  std::function<bool(const ResponseHead&)> head;
  std::function<bool(std::string_view)> body;
};

class Client {
 public:
  Client() = default;
  ~Client();
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  // Follows redirects. The head is the last one, with the "x-" headers of those before it, where the Hub states a
  // file's version. Throws Unreachable. Several threads may call it.
  void fetch(const Request& request, const Receiver& receiver);
  // Ends every transfer, now and later.
  void cancel() { cancelled_ = true; }

 private:
  void* take_handle();

  std::mutex lock_;
  std::vector<void*> idle_handles_;  // each keeps its connections open
  std::atomic<bool> cancelled_ = false;
};

}  // namespace oomless::hub

#include "record/late_threads.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <exception>
#include <thread>

#include "record/torch_symbols.h"

namespace oomless::record {
namespace {

// Longer than PyTorch waits for autograd's threads. A process that is still there by then is joining this thread.
constexpr std::chrono::seconds kLongestShutdown{60};

std::terminate_handler earlier_terminate = std::abort;

void park_or_terminate() {
  // pthread_exit unwinds with no C++ exception. One that is in flight is the script's own failure.
  const auto exception_type =
      reinterpret_cast<void* (*)()>(torch::symbol("libstdc++.so.6", "__cxa_current_exception_type"));
  if (::syscall(SYS_gettid) != ::getpid() && !exception_type()) std::this_thread::sleep_for(kLongestShutdown);
  earlier_terminate();
}

}  // namespace

void park_late_threads() {
  // This library has its own copy of the C++ runtime. The handler belongs in PyTorch's.
  const auto set_terminate =
      reinterpret_cast<decltype(&std::set_terminate)>(torch::symbol("libstdc++.so.6", "_ZSt13set_terminatePFvvE"));
  if (set_terminate) earlier_terminate = set_terminate(park_or_terminate);
}

}  // namespace oomless::record

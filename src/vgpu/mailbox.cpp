#include "vgpu/mailbox.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace oomless::vgpu {
namespace {

std::string path_of(const std::string& topic, int sender, int reader_index) {
  const char* folder = std::getenv("OOMLESS_MAILBOX");
  return std::string(folder ? folder : ".") + "/" + topic + "." + std::to_string(sender) + "." +
         std::to_string(reader_index);
}

}  // namespace

void post(const std::string& topic, int sender, int readers, const Payload& payload) {
  const std::string draft = path_of(topic, sender, -1);
  std::ofstream file(draft, std::ios::binary);
  file << static_cast<char>(payload.truth) << payload.bytes;
  file.close();
  // A link appears whole or not at all.
  bool posted = file.good();
  for (int reader = 0; reader < readers; ++reader) {
    posted = posted && ::link(draft.c_str(), path_of(topic, sender, reader).c_str()) == 0;
  }
  ::unlink(draft.c_str());
  if (!posted) {
    std::perror("oomless: cannot pass data between ranks");
    std::abort();
  }
}

std::optional<Payload> take(const std::string& topic, int sender, int reader_index) {
  const std::string path = path_of(topic, sender, reader_index);
  for (useconds_t pause = 50; ::access(path.c_str(), F_OK) != 0; pause = std::min<useconds_t>(pause * 2, 5000)) {
    if (observer::rank_has_ended(sender) && ::access(path.c_str(), F_OK) != 0) return std::nullopt;
    ::usleep(pause);
  }
  std::ifstream file(path, std::ios::binary);
  const auto truth = static_cast<observer::Truth>(file.get());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  ::unlink(path.c_str());
  return Payload{truth, std::move(bytes).str()};
}

}  // namespace oomless::vgpu

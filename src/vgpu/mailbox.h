// Carries small payloads between the processes of one run, through files in a folder that they share.
#pragma once

#include <optional>
#include <string>

#include "vgpu/observer.h"

namespace oomless::vgpu {

struct Payload {
  observer::Truth truth = observer::Truth::unknown;
  std::string bytes;  // empty if unknown
};

// `readers` processes will each take it once.
void post(const std::string& topic, int sender, int readers, const Payload& payload);
// Waits for it. Empty if the sender, whose global rank is `sender`, has stopped instead.
std::optional<Payload> take(const std::string& topic, int sender, int reader_index);

}  // namespace oomless::vgpu

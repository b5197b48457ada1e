// The way with namespaces: overlays on every folder, and a network that is only a loopback.
#pragma once

#include "launch/overlays.h"

namespace oomless::launch {

// Acts on the calling process, which must have one thread. Throws UserError.
void enter_namespaces(const OverlayPlan& plan);

}  // namespace oomless::launch

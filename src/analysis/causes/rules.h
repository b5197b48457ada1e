// One function for each cause. docs/causes.md says when each applies.
#pragma once

#include <optional>

#include "analysis/causes/evidence.h"

namespace oomless::analysis::causes {

using Finding = std::optional<Cause>;

// state.cpp
Finding static_state(const Evidence& evidence);
Finding optimizer_first_step(const Evidence& evidence);
Finding optimizer_temporaries(const Evidence& evidence);
Finding ddp_overhead(const Evidence& evidence);
// activations.cpp
Finding activations(const Evidence& evidence);
Finding rare_large_batch(const Evidence& evidence);
Finding validation_or_save(const Evidence& evidence);
// huge_request.cpp
Finding single_huge_request(const Evidence& evidence);
// leftovers.cpp
Finding resume(const Evidence& evidence);
Finding idle_module(const Evidence& evidence);
// autograd.cpp
Finding missing_no_grad(const Evidence& evidence);
Finding kept_graph(const Evidence& evidence);
Finding steady_growth(const Evidence& evidence);
Finding lost_gradients(const Evidence& evidence);
// surroundings.cpp
Finding fragmentation(const Evidence& evidence);
Finding workspace(const Evidence& evidence);
Finding stray_context(const Evidence& evidence);
Finding other_process(const Evidence& evidence);
Finding host_ram(const Evidence& evidence);

}  // namespace oomless::analysis::causes

#include "trace/snapshot/roles.h"

#include <map>

namespace oomless::trace {
namespace {

// A block that outlives backward is a gradient, and one that outlives the optimizer's step is its state.
void label_by_lifetime(Process& process, std::size_t earlier) {
  // A phase ends at the next one's first allocation, so its last temporaries have been freed by then.
  std::vector<Id> phase_ends;
  for (Id at = 0; at < process.events.size(); ++at) {
    if (process.events[at].kind == Event::Kind::phase) phase_ends.push_back(at);
  }
  phase_ends.push_back(process.events.size());

  auto end = phase_ends.begin();
  for (std::size_t at = earlier; at < process.blocks.size(); ++at) {
    Block& block = process.blocks[at];
    while (*end <= block.allocated) ++end;
    if (block.role != Role::other) continue;
    const Phase phase = process.events[block.allocated].phase;
    const bool outlives_phase = block.freed == kNone || block.freed > *end;
    if (phase == Phase::forward || phase == Phase::validation) block.role = Role::activations;
    if (phase == Phase::backward && outlives_phase) block.role = Role::gradients;
    if (phase == Phase::optimizer && outlives_phase) block.role = Role::optimizer;
  }
}

// Older blocks often have no stack. One that is never freed and as large as a gradient is that gradient's weight;
// further ones of that size are the optimizer's state for it.
void label_by_size(Process& process, std::size_t earlier) {
  using Size = std::pair<int, Bytes>;
  std::map<Size, int> gradients, weights;
  int first_step = 0;
  bool optimizes = false;
  for (const Block& block : process.blocks) {
    const Event& event = process.events[block.allocated];
    optimizes = optimizes || event.phase == Phase::optimizer;
    if (block.role == Role::weights) ++weights[{block.device, block.size}];
    if (block.role != Role::gradients) continue;
    if (first_step == 0) first_step = event.step;
    if (event.step == first_step) ++gradients[{block.device, block.size}];
  }
  for (std::size_t at = 0; at < earlier; ++at) {
    Block& block = process.blocks[at];
    const auto matching = gradients.find({block.device, block.size});
    if (block.role != Role::other || block.freed != kNone || matching == gradients.end()) continue;
    if (weights[matching->first]++ < matching->second) {
      block.role = Role::weights;
    } else if (optimizes) {
      block.role = Role::optimizer;
    }
  }
}

}  // namespace

void infer_roles(Process& process, std::size_t earlier) {
  label_by_lifetime(process, earlier);
  label_by_size(process, earlier);
}

}  // namespace oomless::trace

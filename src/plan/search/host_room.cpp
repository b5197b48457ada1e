#include "plan/search/host_room.h"

#include <utility>

namespace oomless::plan {

// A script that builds its models on the host and then moves them has given that memory back when it trains. One that
// saves holds its copies from some time after a module's call until the next.
HostRoom host_room_of(const trace::Process& process, Bytes above_peak) {
  using Kind = trace::Event::Kind;
  Bytes level = 0, peak = 0, in_steps = 0, in_saves = 0, since_call = 0;
  int gradients = 0;
  bool is_training = false, saves = false;
  const auto count_since_call = [&] {
    Bytes& highest = std::exchange(saves, false) ? in_saves : in_steps;
    highest = std::max(highest, std::exchange(since_call, level));
    in_steps = std::max(in_steps, level);
  };
  for (const trace::Event& event : process.events) {
    if (event.kind == Kind::host) level = event.bytes;
    if (event.kind == Kind::allocate || event.kind == Kind::free) {
      if (process.blocks[event.index].role == trace::Role::gradients) gradients += event.kind == Kind::free ? -1 : 1;
    }
    peak = std::max(peak, level);
    is_training = is_training || event.phase == trace::Phase::backward || event.step > 1;
    since_call = is_training ? std::max(since_call, level) : level;
    saves = saves || (is_training && event.phase == trace::Phase::save && gradients == 0);
    if (is_training && event.kind == Kind::call_begin) count_since_call();
  }
  level = 0;  // no pass follows
  count_since_call();
  const auto room_above = [&](Bytes held) { return std::max<Bytes>(above_peak + peak - held, 0); };
  return {room_above(in_steps), room_above(std::max(in_steps, in_saves))};
}

}  // namespace oomless::plan

// Offers expandable segments, under which freed memory can serve a request of any size.
#include <utility>

#include "plan/registry.h"

namespace oomless::plan::fixes::allocator_settings {

Planning planning() {
  Planning planning;
  planning.allocator = {
      .fix = {.id = "allocator_settings", .options = {{"settings", std::string("expandable_segments:True")}}},
      .apply = [](allocator::Settings& settings) { return !std::exchange(settings.expandable_segments, true); }};
  return planning;
}

}  // namespace oomless::plan::fixes::allocator_settings

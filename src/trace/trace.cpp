#include "trace/trace.h"

#include <algorithm>

namespace oomless::trace {

std::int64_t Layout::elements() const {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count *= extent;
  return count;
}

const Argument* Process::argument(const Op& op, std::string_view name) const {
  const std::vector<std::string>& names = operators[op.op].argument_names;
  const auto position = static_cast<std::size_t>(std::find(names.begin(), names.end(), name) - names.begin());
  if (position >= names.size() || position >= op.arguments.size()) return nullptr;
  return op.arguments[position].kind == Argument::Kind::none ? nullptr : &op.arguments[position];
}

}  // namespace oomless::trace

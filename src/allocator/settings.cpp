#include <algorithm>
#include <bit>
#include <cstdlib>
#include <string>

#include "allocator/replay.h"

namespace oomless::allocator {
namespace {

constexpr std::size_t kDivisionIntervals = 16;

Bytes mebibytes(const std::string& text) {
  return std::clamp<Bytes>(std::strtoll(text.c_str(), nullptr, 10), 20, kUnlimited / kMiB) * kMiB;
}

int divisions_in(const std::string& text) {
  return static_cast<int>(std::bit_floor(std::min(std::strtoul(text.c_str(), nullptr, 10), 512UL)));
}

// "4", or "[256:1,512:2,>:4]": a count for each size in MiB, the first also below it and ">" above the last.
std::vector<int> parse_divisions(const std::string& text) {
  if (!text.starts_with('[')) return std::vector<int>(kDivisionIntervals, divisions_in(text));  // NOLINT
  std::vector<int> divisions(kDivisionIntervals, 0);
  std::size_t last = 0;
  for (std::size_t at = 1, colon = 0; (colon = text.find(':', at)) != std::string::npos;) {
    const int count = divisions_in(text.substr(colon + 1));
    if (text[at] == '>') {
      std::fill(divisions.begin() + static_cast<std::ptrdiff_t>(last) + 1, divisions.end(), count);
    } else {
      const unsigned long size = std::max(std::strtoul(text.c_str() + at, nullptr, 10), 1UL);
      last = std::min<std::size_t>(std::bit_width(size) - 1, kDivisionIntervals - 1);
      std::fill(divisions.begin() + static_cast<std::ptrdiff_t>(at == 1 ? 0 : last),
                divisions.begin() + static_cast<std::ptrdiff_t>(last) + 1, count);
    }
    at = std::min(text.find(',', colon), text.size() - 1) + 1;
  }
  return divisions;
}

double fraction_in(const std::string& text, double otherwise) {
  const double value = std::strtod(text.c_str(), nullptr);
  return value > 0 && value <= 1 ? value : otherwise;
}

}  // namespace

// PyTorch has accepted the text already, so what is not understood here is not about placement.
Settings Settings::parse(std::string_view text) {
  std::string rest(text);
  std::erase(rest, ' ');
  Settings settings;
  for (std::size_t at = 0; at < rest.size();) {
    const std::size_t colon = std::min(rest.find_first_of(":,", at), rest.size() - 1);
    const bool list = rest[colon + 1] == '[';
    const std::size_t end = std::min(rest.find(',', list ? rest.find(']', colon) : colon), rest.size());
    const std::string key = rest.substr(at, colon - at), value = rest.substr(colon + 1, end - std::min(end, colon + 1));
    if (key == "expandable_segments") settings.expandable_segments = value == "True";
    if (key == "max_split_size_mb") settings.max_split_size = mebibytes(value);
    if (key == "max_non_split_rounding_mb") settings.max_non_split_rounding = mebibytes(value);
    if (key == "large_segment_size_mb") settings.large_segment = std::min(mebibytes(value), 64 * kGiB);
    if (key == "roundup_power2_divisions") settings.roundup_divisions = parse_divisions(value);
    if (key == "garbage_collection_threshold") settings.garbage_collection_threshold = fraction_in(value, 0);
    if (key == "per_process_memory_fraction") settings.memory_fraction = fraction_in(value, 1);
    at = end + 1;
  }
  return settings;
}

}  // namespace oomless::allocator

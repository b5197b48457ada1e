#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace oomless {

using Bytes = std::int64_t;
constexpr Bytes kKiB = 1024, kMiB = 1024 * kKiB, kGiB = 1024 * kMiB;

// "512.32 GiB", "20.0 MiB", "96 bytes"
std::string format_bytes(Bytes bytes);
// "65,536"
std::string format_count(std::int64_t count);
// "1 step", "3 steps"
std::string format_plural(std::int64_t count, std::string_view noun, std::string_view plural = {});
// "24GiB", "24 GB" (1024-based, as cards are sold), "1.5g", or plain bytes. Throws UserError.
Bytes parse_bytes(std::string_view text);

}  // namespace oomless

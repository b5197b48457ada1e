#include "vgpu/reduction.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace oomless::vgpu {
namespace {

struct Bfloat16 {
  std::uint16_t bits;
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;
  Float16() = default;
  explicit Float16(float value) {
    const float magnitude = std::abs(value);
    int code = std::isnan(value) ? 0x7e00 : 0x7c00;
    if (magnitude < 65520) {
      const int exponent = std::max(std::ilogb(std::max(magnitude, 1e-30F)), -14);
      code = (exponent + 14) * 1024 + static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
    }
    bits = code | (std::signbit(value) ? 0x8000 : 0);
  }
  explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float special = fraction ? NAN : INFINITY;
    const float finite = std::ldexp(static_cast<float>(fraction + (exponent ? 1024 : 0)), std::max(exponent, 1) - 25);
    return std::copysign(exponent == 31 ? special : finite, bits >> 15 ? -1.0F : 1.0F);
  }
};

// Calls `action(stored, wide)` with a value of the type in memory and one of the type to compute in.
template <class Action>
auto with_type(DataType type, Action action) {
  switch (type) {
    case DataType::int8:
      return action(std::int8_t{}, std::int64_t{});
    case DataType::int32:
      return action(std::int32_t{}, std::int64_t{});
    case DataType::uint32:
      return action(std::uint32_t{}, std::uint64_t{});
    case DataType::int64:
      return action(std::int64_t{}, std::int64_t{});
    case DataType::uint64:
      return action(std::uint64_t{}, std::uint64_t{});
    case DataType::float16:
      return action(Float16{}, float{});
    case DataType::bfloat16:
      return action(Bfloat16{}, float{});
    case DataType::float32:
      return action(float{}, float{});
    case DataType::float64:
      return action(double{}, double{});
    default:
      return action(std::uint8_t{}, std::uint64_t{});
  }
}

template <class Stored, class Wide>
Wide load(const void* address) {
  Stored value;
  std::memcpy(&value, address, sizeof value);
  return static_cast<Wide>(value);
}

template <class Wide>
Wide combine(Wide left, Wide right, Reduction reduction) {
  if (reduction == Reduction::maximum) return std::max(left, right);
  if (reduction == Reduction::minimum) return std::min(left, right);
  return reduction == Reduction::product ? left * right : left + right;
}

}  // namespace

std::size_t size_of(DataType type) {
  return with_type(type, [](auto stored, auto /*wide*/) { return sizeof stored; });
}

bool is_floating(DataType type) { return type >= DataType::float16; }

double read_number(const void* address, DataType type) {
  return with_type(
      type, [&]<class Stored, class Wide>(Stored, Wide) { return static_cast<double>(load<Stored, Wide>(address)); });
}

std::string reduce(const std::vector<const std::string*>& parts, DataType type, Reduction reduction, double scale) {
  return with_type(type, [&]<class Stored, class Wide>(Stored, Wide) {
    std::string result = *parts.front();
    for (std::size_t at = 0; at < result.size(); at += sizeof(Stored)) {
      Wide value = load<Stored, Wide>(&result[at]);
      for (std::size_t part = 1; part < parts.size(); ++part) {
        value = combine(value, load<Stored, Wide>(&(*parts[part])[at]), reduction);
      }
      if (reduction == Reduction::average) value /= static_cast<Wide>(parts.size());
      if constexpr (std::is_floating_point_v<Wide>) value *= static_cast<Wide>(scale);
      const auto stored = static_cast<Stored>(value);
      std::memcpy(&result[at], &stored, sizeof stored);
    }
    return result;
  });
}

}  // namespace oomless::vgpu

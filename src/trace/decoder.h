// Reads the fields of one record, and refuses what no recorder writes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "trace/trace.h"

namespace oomless::trace {

constexpr Bytes kLargestSize = Bytes{1} << 48;

[[noreturn]] inline void damaged(const std::string& why) { throw UserError("The trace is damaged: " + why + "."); }

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }

  std::int64_t number() {
    std::uint64_t bits = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      bits |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return static_cast<std::int64_t>((bits >> 1) ^ -(bits & 1));
    }
    damaged("a record ends too soon");
  }

  std::int64_t number(std::int64_t least, std::int64_t most) {
    const std::int64_t value = number();
    if (value < least || value > most) damaged("the number " + std::to_string(value) + " is out of range");
    return value;
  }

  bool flag() { return number() != 0; }
  Bytes bytes() { return number(0, Bytes{1} << 60); }
  int device() { return static_cast<int>(number(0, 1023)); }
  // Of a list; every item takes at least a byte.
  std::size_t length() { return number(0, static_cast<std::int64_t>(rest_.size())); }

  template <class Table>
  Id index(const Table& table) {
    return static_cast<Id>(number(0, static_cast<std::int64_t>(table.size()) - 1));
  }
  template <class Table>
  Id optional_index(const Table& table) {
    return static_cast<Id>(number(-1, static_cast<std::int64_t>(table.size()) - 1));
  }

  std::string_view text() {
    const std::size_t size = length();
    if (size > rest_.size()) damaged("a record ends too soon");
    const std::string_view letters = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return letters;
  }

  std::vector<std::int64_t> numbers() {
    std::vector<std::int64_t> list(length());
    for (std::int64_t& item : list) item = number();
    return list;
  }

 private:
  std::string_view rest_;
};

}  // namespace oomless::trace

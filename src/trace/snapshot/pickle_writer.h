#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

namespace oomless::trace {

// Writes lists, dictionaries, texts and integers with the few opcodes that memory_viz's own reader knows.
class PickleWriter {
 public:
  void begin_list() { bytes_ += "]("; }
  void end_list() { bytes_ += 'e'; }
  void begin_dictionary() { bytes_ += "}("; }
  void end_dictionary() { bytes_ += 'u'; }

  void write(std::int64_t integer);
  void write(std::string_view text);
  template <typename T>
  void entry(std::string_view key, const T& value) {
    write(key);
    write(value);
  }

  // Keeps the value just written, so that `recall` can repeat it.
  std::uint32_t remember();
  void recall(std::uint32_t number);

  [[nodiscard]] std::string finish() const { return bytes_ + '.'; }

 private:
  void append(char opcode, std::uint64_t argument, int size);

  std::string bytes_ = "\x80\x04";
  std::unordered_map<std::string, std::uint32_t> texts_;
  std::uint32_t remembered_ = 0;
};

}  // namespace oomless::trace

// A file or standard input, read once from start to end. Compressed data is unpacked on the way.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace oomless {

class Input {
 public:
  // "-" is standard input. Every member throws UserError, naming the file and the reason.
  static Input open(const std::string& path);
  static Input of_bytes(std::string bytes, std::string name = "the input");
  Input(Input&&) noexcept;
  ~Input();

  [[nodiscard]] const std::string& name() const { return name_; }
  // The next bytes, which stay unread. Fewer than `count` only at the end.
  std::string_view peek(std::size_t count);
  // Fewer than `count` only at the end.
  std::size_t read(char* into, std::size_t count);
  std::string read_rest();

 private:
  class Unpacker;
  Input(std::string name, int descriptor, std::string ahead);
  std::size_t read_descriptor(char* into, std::size_t count);

  std::string name_;
  int descriptor_;
  std::string ahead_;
  std::size_t ahead_used_ = 0;
  std::unique_ptr<Unpacker> unpacker_;
};

}  // namespace oomless

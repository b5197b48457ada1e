#pragma once

#include <string>

#include "base/input.h"

namespace oomless::oomlog {

void append_utf8(std::string& text, char32_t code);

// Gives a text in UTF-8. PowerShell and Notepad write UTF-16, with or without a byte-order mark.
class Decoder {
 public:
  // Throws UserError if the input is not text.
  explicit Decoder(Input& input);

  // Appends the next `count` bytes of the input. False at its end.
  bool append(std::string& text, std::size_t count);

 private:
  enum class Encoding : std::uint8_t { bytes, utf16_little, utf16_big };
  void append_utf16(std::string& text);

  Input& input_;
  Encoding encoding_ = Encoding::bytes;
  std::string units_;
  char32_t high_surrogate_ = 0;
};

}  // namespace oomless::oomlog

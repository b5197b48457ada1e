#include "oomlog/decoder.h"

#include <fmt/format.h>

#include <array>

#include "base/error.h"

namespace oomless::oomlog {
namespace {

constexpr std::pair<std::string_view, std::string_view> kForeignFiles[]{
    {"PK\x03\x04", "a zip archive, such as a checkpoint from torch.save"},
    {"\x89PNG", "a picture; paste the error as text"},
    {"\xff\xd8\xff", "a picture; paste the error as text"},
    {"%PDF-", "a PDF; paste the error as text"},
    {"\177ELF", "a program"}};

[[noreturn]] void refuse(const Input& input, std::string_view what) {
  throw UserError(fmt::format("{} is not a log, a memory snapshot or a trace: it is {}.", input.name(), what));
}

}  // namespace

void append_utf8(std::string& text, char32_t code) {
  const int following = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(following ? (0xff80 >> following) | code >> (6 * following) : code);
  for (int rest = following; rest-- > 0;) text += static_cast<char>(0x80 | ((code >> (6 * rest)) & 0x3f));
}

Decoder::Decoder(Input& input) : input_(input) {
  const std::string_view head = input.peek(4096);
  for (const auto& [magic, what] : kForeignFiles) {
    if (head.starts_with(magic)) refuse(input, what);
  }
  std::array<std::size_t, 2> zeros{};
  std::size_t controls = 0;
  for (std::size_t at = 0; at < head.size(); ++at) {
    zeros[at % 2] += head[at] == 0;
    controls += (head[at] > 0 && head[at] < 7) || (head[at] > 15 && head[at] < 26);
  }
  const auto mostly_zero = [&](int side) { return zeros[side] > head.size() / 4 && zeros[1 - side] < zeros[side] / 8; };
  if (head.starts_with("\xff\xfe") || mostly_zero(1)) {
    encoding_ = Encoding::utf16_little;
  } else if (head.starts_with("\xfe\xff") || mostly_zero(0)) {
    encoding_ = Encoding::utf16_big;
  } else if (controls > 4 && controls > head.size() / 32) {
    refuse(input, "binary data");
  }
}

bool Decoder::append(std::string& text, std::size_t count) {
  if (encoding_ != Encoding::bytes) units_.clear();
  std::string& target = encoding_ == Encoding::bytes ? text : units_;
  const std::size_t held = target.size();
  target.resize(held + count);
  const std::size_t got = input_.read(target.data() + held, count);
  target.resize(held + got);
  if (encoding_ != Encoding::bytes) append_utf16(text);
  return got == count;
}

void Decoder::append_utf16(std::string& text) {
  const std::size_t high = encoding_ == Encoding::utf16_little ? 1 : 0;
  for (std::size_t at = 0; at + 1 < units_.size(); at += 2) {
    const char32_t unit =
        static_cast<unsigned char>(units_[at + high]) << 8 | static_cast<unsigned char>(units_[at + 1 - high]);
    if (unit < 0x80) {
      text += static_cast<char>(unit);
    } else if (unit >= 0xd800 && unit < 0xdc00) {
      high_surrogate_ = unit - 0xd800;
    } else {
      append_utf8(text, unit >= 0xdc00 && unit < 0xe000 ? 0x10000 + (high_surrogate_ << 10) + unit - 0xdc00 : unit);
    }
  }
}

}  // namespace oomless::oomlog

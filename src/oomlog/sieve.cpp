#include "oomlog/sieve.h"

#include <array>
#include <cstdint>

#include "base/strings.h"
#include "oomlog/pattern.h"

namespace oomless::oomlog {
namespace {

// The last twelve letters fit one integer, at five bits each. Everything but letters is skipped, so a phrase is
// found across a line break. A table on the last six letters keeps nearly every position from being compared.
constexpr std::size_t kLetterBits = 5, kWindowLetters = 12, kFilterLetters = 6, kFilterBits = 14;

constexpr std::uint64_t mask_of(std::size_t letters) { return (std::uint64_t{1} << (letters * kLetterBits)) - 1; }

constexpr std::size_t filter_slot(std::uint64_t window) {
  return static_cast<std::uint32_t>((window & mask_of(kFilterLetters)) * 2654435761U) >> (32 - kFilterBits);
}

constexpr auto kLetterCodes = [] {
  std::array<std::uint8_t, 256> codes{};
  for (int letter = 'a'; letter <= 'z'; ++letter) codes[letter] = codes[letter - 0x20] = letter & 31;
  return codes;
}();

struct Telltales {
  struct Entry {
    std::uint64_t letters, mask;
  };
  std::vector<std::vector<Entry>> buckets{1};
  std::array<std::uint16_t, 1 << kFilterBits> filter{};  // a bucket; the first is empty

  Telltales() {
    for (const std::string& letters : telltale_letters()) {
      // Both ends, so that one survives a logger's prefix in the middle of the phrase.
      add(std::string_view(letters).substr(0, kWindowLetters));
      if (letters.size() > kWindowLetters) add(std::string_view(letters).substr(letters.size() - kWindowLetters));
    }
  }

  void add(std::string_view letters) {
    std::uint64_t window = 0;
    for (const unsigned char letter : letters) window = window << kLetterBits | kLetterCodes[letter];
    std::uint16_t& bucket = filter[filter_slot(window)];
    if (bucket == 0) {
      bucket = static_cast<std::uint16_t>(buckets.size());
      buckets.emplace_back();
    }
    buckets[bucket].push_back({window, mask_of(letters.size())});
  }

  [[nodiscard]] bool end_at(std::uint64_t window) const {
    const std::vector<Entry>& entries = buckets[filter[filter_slot(window)]];
    return std::any_of(entries.begin(), entries.end(),
                       [&](Entry entry) { return (window & entry.mask) == entry.letters; });
  }
};

}  // namespace

std::vector<std::size_t> suspicious_offsets(std::string_view text) {
  static const Telltales telltales;
  constexpr std::size_t kBatch = 4096;
  std::vector<std::size_t> offsets;
  std::array<std::uint8_t, kBatch> letters;
  std::array<std::uint16_t, kBatch> positions;
  std::uint64_t window = 0;
  for (std::size_t start = 0; start < text.size(); start += kBatch) {
    // Two loops, as neither then has a branch that depends on the text.
    std::size_t count = 0;
    for (std::size_t at = 0, size = std::min(kBatch, text.size() - start); at < size; ++at) {
      const std::uint8_t code = kLetterCodes[static_cast<unsigned char>(text[start + at])];
      letters[count] = code;
      positions[count] = static_cast<std::uint16_t>(at);
      count += code != 0;
    }
    for (std::size_t at = 0; at < count; ++at) {
      window = window << kLetterBits | letters[at];
      if (telltales.filter[filter_slot(window)] && telltales.end_at(window)) offsets.push_back(start + positions[at]);
    }
  }
  return offsets;
}

}  // namespace oomless::oomlog

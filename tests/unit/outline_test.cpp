#include "hub/outline.h"

#include <gtest/gtest.h>

#include <random>

namespace oomless::hub {
namespace {
using namespace std::string_literals;

constexpr Bytes kWeights = 512 * kKiB;

std::string number(Bytes value, int width) {
  std::string bytes;
  for (int index = 0; index < width; ++index) bytes += static_cast<char>(value >> (8 * index));
  return bytes;
}

std::string safetensors() {
  const std::string header = R"({"__metadata__":{"format":"pt"},"ids":{"dtype":"I64","data_offsets":[0,8]},)"
                             R"("weight":{"dtype":"F32","data_offsets":[8,524296]}})";
  return number(static_cast<Bytes>(header.size()), 8) + header + "integers" + std::string(kWeights, '#');
}

std::string zip(const std::vector<std::pair<std::string, std::string>>& records) {
  std::string file, directory;
  for (const auto& [name, content] : records) {
    directory += "PK\1\2" + std::string(24, '\0') + number(static_cast<Bytes>(name.size()), 2) + std::string(12, '\0');
    directory += number(static_cast<Bytes>(file.size()), 4) + name;
    file.append("PK\3\4").append(name).append(content);
  }
  return file + directory + "PK\5\6" + std::string(12, '\0') + number(static_cast<Bytes>(file.size()), 4) + "\0\0"s;
}

std::string pickled() {
  return zip({{"a/data.pkl", "pickle"}, {"a/data/0", std::string(kWeights, '#')}, {"a/version", "three"}});
}

// The dots inside the string and the name do not end a pickle.
std::string legacy() {
  return "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M...}.ctorch._utils\nf\nX\x03\0\0\0a.b.]K.."s +
         std::string(kWeights, '#');
}

// The pieces, joined; "whole" if there is no outline.
std::string outline(const std::string& file) {
  const auto size = static_cast<Bytes>(file.size());
  const auto pieces =
      outline_of(size, [&](Bytes offset, Bytes count) { return offset > size ? "" : file.substr(offset, count); });
  if (!pieces) return "whole";
  std::string joined;
  for (const Piece& piece : *pieces) {
    if (!piece.content.empty()) {
      EXPECT_EQ(piece.content, file.substr(piece.offset, piece.content.size()));
    }
    joined += piece.content;
  }
  return joined;
}

TEST(Outline, SafetensorsKeepsTheHeaderAndIntegers) {
  EXPECT_EQ(outline(safetensors()) + std::string(kWeights, '#'), safetensors());
}

TEST(Outline, AnArchiveKeepsAllButItsTensors) {
  const std::string kept = outline(pickled());
  for (const char* part : {"pickle", "three", "PK\5\6"}) EXPECT_NE(kept.find(part), std::string::npos) << part;
  EXPECT_EQ(kept.find('#'), std::string::npos);
}

TEST(Outline, TheOldFormatKeepsItsPickles) { EXPECT_EQ(outline(legacy()) + std::string(kWeights, '#'), legacy()); }

TEST(Outline, OtherFilesComeWhole) {
  const std::string data(kWeights, '#');
  EXPECT_EQ(outline(data), "whole");
  EXPECT_EQ(outline(""), "whole");
  EXPECT_EQ(outline(zip({{"images/1.png", data}})), "whole");
  EXPECT_EQ(outline(zip({{"a/data.pkl", ""}, {"a/constants.pkl", ""}, {"a/data/0", data}})), "whole");
  EXPECT_EQ(outline(zip({{"a/data.pkl", std::string(200, 's')}})), "whole");
}

TEST(Outline, DamageNeverThrows) {
  std::mt19937 random(1);
  for (const std::string& file : {safetensors(), pickled(), legacy()}) {
    for (int trial = 0; trial < 300; ++trial) {
      std::string damaged = file;
      const std::size_t distance = random() % 200;
      damaged[trial % 2 ? distance : file.size() - 1 - distance] = static_cast<char>(random());
      EXPECT_NO_THROW(outline(damaged));
    }
  }
}

}  // namespace
}  // namespace oomless::hub

// A quick, seeded stand-in for scripts/fuzz: damaged input is read or refused, and nothing else.
#include <gtest/gtest.h>

#include <random>

#include "../fuzz/targets.h"

namespace oomless::fuzz {
namespace {

std::string mutated(std::string bytes, std::mt19937& random) {
  const std::size_t at = random() % bytes.size(), from = random() % bytes.size(), length = 1 + random() % 8;
  switch (random() % 5) {
    case 0:
      return bytes.substr(0, at);
    case 1:
      return bytes.erase(at, length);
    case 2:
      return bytes.insert(at, bytes.substr(from, length));
    default:
      bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
      return bytes;
  }
}

TEST(Mutation, EveryReaderAcceptsOrRefuses) {
  for (const char* reader : {"text", "pickle", "trace", "records", "plan"}) {
    const std::string whole = seed(reader);
    ASSERT_TRUE(read(reader, whole)) << reader;
    std::mt19937 random(1);
    for (int round = 0; round < 300; ++round) EXPECT_NO_THROW(read(reader, mutated(whole, random))) << reader << round;
  }
}

}  // namespace
}  // namespace oomless::fuzz

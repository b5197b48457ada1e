#include <gtest/gtest.h>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"

namespace oomless {
namespace {

TEST(Units, ReadsSizesAsPeopleTypeThem) {
  for (const char* text : {"24GiB", "24 GB", "24g", "24576MiB", "25769803776", " 24.0 gib "}) {
    EXPECT_EQ(parse_bytes(text), 24 * kGiB) << text;
  }
}

TEST(Units, RefusesWhatIsNotASize) {
  for (const char* text : {"", "24", "-1GiB", "0GiB", "nan", "inf", "24GX", "GiB", "1,5GiB", "99999999TiB"}) {
    EXPECT_THROW(parse_bytes(text), UserError) << text;
  }
}

TEST(Units, FormatsSizesAndCounts) {
  EXPECT_EQ(format_bytes(3 * kGiB / 2), "1.50 GiB");
  EXPECT_EQ(format_bytes(1), "1 byte");
  EXPECT_EQ(format_count(-123456), "-123,456");
  EXPECT_EQ(format_plural(2, "pass", "passes"), "2 passes");
}

TEST(Text, KeepsLettersAndDropsControlCodes) {
  EXPECT_EQ(printable("na\xc3\xafve\033[2J\xff\xc2\x9b"), "na\xc3\xafve?[2J???");
}

TEST(Text, QuotesWordsForAShell) {
  EXPECT_EQ(shell_words({"sh", "-c", "echo 'a'", ""}), R"(sh -c 'echo '\''a'\''' '')");
}

}  // namespace
}  // namespace oomless

#include "base/card.h"

#include <gmock/gmock.h>

#include "base/error.h"

namespace oomless {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Cards, NamesAreForgiving) {
  for (const char* name : {"rtx3090", "3090", "RTX 3090", "NVIDIA GeForce RTX 3090", "rtx-3090 24GB"}) {
    EXPECT_EQ(find_card(name).id, "rtx3090") << name;
  }
  EXPECT_EQ(find_card("A100 80GB").id, "a100-80");
  EXPECT_EQ(find_card("H100-80").id, "h100");
  EXPECT_EQ(find_card("Quadro RTX 8000").id, "rtx8000");
}

TEST(Cards, EachIsFoundByItsOwnNames) {
  for (const Card& card : known_cards()) {
    EXPECT_EQ(find_card(card.id).id, card.id);
    EXPECT_EQ(find_card(card.name).id, card.id);
    EXPECT_GT(card.context, 0);
  }
}

TEST(Cards, AnUnknownNameGetsTheNearest) {
  EXPECT_THAT([] { find_card("rtx309"); }, ThrowsMessage<UserError>(HasSubstr("are rtx3090")));
  EXPECT_THAT([] { find_card("a100"); }, ThrowsMessage<UserError>(HasSubstr("a100-40 or a100-80")));
  EXPECT_THROW(find_card(""), UserError);
}

}  // namespace
}  // namespace oomless

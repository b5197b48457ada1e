#pragma once

#include <string_view>
#include <vector>

#include "oomlog/log.h"

namespace oomless::oomlog {

struct Message {
  Error error;
  std::size_t offset = 0;  // in the raw text
};

// The messages in a stretch of a log, in order. The text before `from` is read for tracebacks only.
std::vector<Message> find_messages(std::string_view raw, std::size_t from);

}  // namespace oomless::oomlog

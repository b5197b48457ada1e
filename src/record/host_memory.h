// What the real process would hold on the host: its tensors, hollow ones included, and everything else.
#pragma once

#include <cstddef>

#include "record/contents.h"

namespace oomless::record::host {

void allocated(Address begin, std::size_t bytes, bool pinned);
void freed(Address begin);
// The range lies in one tensor's memory, whose release we will hear of.
bool owns(Address begin, std::size_t bytes);
// Measures what is not tensors: the interpreter, libraries, Python objects.
void measure_the_rest();

}  // namespace oomless::record::host

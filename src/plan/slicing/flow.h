// Follows a dimension of a module's arguments through every operator of its call.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "plan/slicing/uses.h"

namespace oomless::plan::slicing {

// A call's tensor arguments by the names that python/oomless/fixes/slice_call.py uses.
std::vector<std::pair<std::string, const trace::Tensor*>> arguments_of(const trace::Call& call);

// The dimension to cut, for each argument that is cut.
using Cuts = std::map<std::string, std::int64_t>;

struct Flow {
  std::int64_t length = 0;          // how many slices there can be at most
  std::vector<std::int64_t> joins;  // for each output, its dimension, or -1 if every slice gives the same
  std::unordered_set<Id> ops;       // those whose work shrinks with the slice
};

// How many slices the cuts allow in this call; 0 if their extents do not agree.
std::int64_t length_of(const trace::Process& process, const trace::Call& call, const Cuts& cuts);
// Nothing unless each position of the result depends only on the same position of the cut arguments, and the call
// can be repeated without leaving a mark.
std::optional<Flow> follow(const Uses& uses, const trace::Call& call, const Cuts& cuts);

}  // namespace oomless::plan::slicing

// The weights and gradients that each module holds, for the modules that a plan may offload.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "plan/search/survey.h"

namespace oomless::plan {

// A module is large if its weights take more than this part of the budget.
constexpr Bytes kLargeShareOfBudget = 4;

// What a module and its parts hold.
struct Holding {
  std::vector<Id> frozen, trained, gradients;  // blocks that are large enough to move
  bool any_trained = false;
  std::set<Id> deepest;  // targets
};

std::map<Id, Holding> holdings_of(const Survey& survey);

Bytes bytes_of(const Survey& survey, const std::vector<Id>& blocks);

// A copy costs the host as much whatever its size, so a model that is larger than the card may keep its smallest
// weights there, with their gradients. Returns the size from which the others move, or 0 if that spares too few.
Bytes smallest_worth_copying(const Survey& survey, const Holding& holding);

}  // namespace oomless::plan

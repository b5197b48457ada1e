// Two runs' numbers, and where they differ.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "verify/capture.h"

namespace oomless::verify {

struct Difference {
  std::string name;  // a parameter, a buffer, "loss"
  std::string what;  // "gradient is missing"
  int step = 0;      // the first in which it showed
  int rank = 0;
};

struct Step {
  std::optional<double> loss, other_loss;  // summed over the step's backward passes
  bool losses_agree = true;
  double gradient_norm = 0;
  double gradient_error = 0;  // the largest of one gradient, relative to `gradient_norm`
};

struct Comparison {
  bool bitwise = true;
  double max_relative_error = 0;
  std::string worst;  // where that was
  double tolerance = 0;
  std::string precision;  // the coarsest in use, which sets the tolerance
  std::vector<Difference> differences;
  std::vector<Step> steps;  // of the first process
  int usable_steps = 0;     // whose gradients are finite and not all zero
  int gradients = 0, buffers = 0, outputs = 0, ranks = 0;

  [[nodiscard]] bool equal() const { return differences.empty(); }
  [[nodiscard]] bool first_loss_agrees() const { return !steps.empty() && steps[0].loss && steps[0].losses_agree; }
};

// Gradients may differ by rounding. With `exact`, parameters and buffers may not.
Comparison compare(const Captures& reference, const Captures& other, bool exact);

}  // namespace oomless::verify

// How far rounding alone moves each gradient. It is measured on more runs of the unchanged command, whose
// parameters are jittered in their last bits.
#pragma once

#include <map>
#include <string>

#include "verify/capture.h"

namespace oomless::verify {

class Noise {
 public:
  // One sample of a small tensor's noise can be near zero by chance, so the largest of this many counts.
  static constexpr int kSamples = 3;

  void add(const Capture& reference, const Capture& jittered);

  // The largest distance of that gradient in the steps around this one.
  [[nodiscard]] double of(const std::string& name, int step) const;
  // In how many steps some gradient moved by at least `error` of the global norm.
  [[nodiscard]] int steps_beyond(double error) const;

 private:
  std::map<std::string, std::map<int, double>> distances_;
  std::map<int, double> step_errors_;
};

// By file name, as Captures are.
using Noises = std::map<std::string, Noise>;
Noises measure_noise(const Captures& reference, const Captures& jittered, Noises earlier = {});

}  // namespace oomless::verify

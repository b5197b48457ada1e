#include "verify/noise.h"

#include <algorithm>

#include "verify/numbers.h"

namespace oomless::verify {

void Noise::add(const Capture& reference, const Capture& jittered) {
  for (int step = 1; step <= reference.last_step(); ++step) {
    const auto others = jittered.by_name(Kind::gradient, step);
    double global_norm = 0, largest = 0;
    for (const Record& record : reference.records(Kind::gradient, step)) {
      const Values values = reference.values(record);
      global_norm = std::hypot(global_norm, norm(values));
      const auto other = others.find(record.name);
      const double gap = other == others.end() ? kInfinite : distance(values, jittered.values(*other->second));
      if (!std::isfinite(gap)) continue;  // what was not measured excuses nothing
      double& known = distances_[record.name][step];
      known = std::max(known, gap);
      largest = std::max(largest, gap);
    }
    step_errors_[step] = std::max(step_errors_[step], ratio(largest, global_norm));
  }
}

double Noise::of(const std::string& name, int step) const {
  constexpr int kNeighbours = kSamples - 1;
  const auto found = distances_.find(name);
  if (found == distances_.end()) return 0;
  const std::map<int, double>& by_step = found->second;
  double largest = 0;
  for (auto at = by_step.lower_bound(step - kNeighbours); at != by_step.upper_bound(step + kNeighbours); ++at) {
    largest = std::max(largest, at->second);
  }
  return largest;
}

int Noise::steps_beyond(double error) const {
  return static_cast<int>(std::ranges::count_if(step_errors_, [&](const auto& seen) { return seen.second >= error; }));
}

Noises measure_noise(const Captures& reference, const Captures& jittered, Noises earlier) {
  for (const auto& [name, capture] : reference) {
    if (const auto found = jittered.find(name); found != jittered.end()) earlier[name].add(capture, found->second);
  }
  return earlier;
}

}  // namespace oomless::verify

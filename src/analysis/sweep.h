// How a run's need follows its own settings.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "analysis/result.h"

namespace oomless::analysis {

struct Setting {
  std::string name;
  std::vector<std::string> values;  // the first is used while the other settings vary

  // "batch=1,2,4". Throws UserError.
  static Setting parse(std::string_view text);
};

using Choice = std::map<std::string, std::string>;  // a value for each setting

struct Measurement {
  std::string failure;  // the script's own; then there are no figures
  bool fits = false, too_close = false;
  Bytes required = 0, peak_allocated = 0;
  Bytes pass_peak = 0;  // in forward and backward, where the optimizer's peak does not hide a trend
  std::string cause;

  static Measurement of(const Result& result);
};

struct SweepPoint {
  std::string value;
  Measurement measured;
  bool searched = false;  // not among the listed values
};

struct Trend {
  std::string name;
  std::vector<SweepPoint> points;  // ascending, if the values are numbers
  std::string growth;              // flat, sublinear, linear, quadratic, cubic, quartic, grows, falls or differs
  double factor = 1;               // of the need: for twice the value, or from the least to the most demanding choice
  bool numeric = false;
  std::optional<std::string> largest_fitting;
};

struct Sweep {
  Card card;
  Choice base;
  Measurement at_base;
  std::vector<Trend> trends;  // the one that matters most first

  [[nodiscard]] bool anything_fits() const;
};

// Varies one setting at a time, then narrows the gap between a value that fits and one that does not.
Sweep sweep(const std::vector<Setting>& settings, const Card& card,
            const std::function<Measurement(const Choice&)>& measure);
// Throws UserError unless the command has a {NAME} for each setting, and each is named once.
void require_placeholders(const std::vector<std::string>& command, const std::vector<Setting>& settings);
std::vector<std::string> substituted(std::vector<std::string> command, const Choice& choice);
// The known cards that have room for a need measured on `card`, smallest first.
std::vector<Card> cards_with_room(Bytes required, const Card& card);

}  // namespace oomless::analysis

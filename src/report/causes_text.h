#pragma once

#include <string>
#include <vector>

#include "analysis/result.h"
#include "report/style.h"

namespace oomless::report {

// "  train.py:12  loss.backward()\n", or nothing for an unknown place.
std::string place_text(const analysis::Place& place, const Style& style, std::string_view lead = "  ");
// The first cause in full, then the others. A blank line follows each. A place that equals `shown` is left out.
std::string causes_text(const std::vector<analysis::Cause>& causes, const Style& style,
                        const analysis::Place& shown = {});

}  // namespace oomless::report

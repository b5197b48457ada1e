#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "analysis/sweep.h"
#include "report/style.h"

namespace oomless::report {

std::string sweep_text(const analysis::Sweep& sweep, const Style& style);
nlohmann::ordered_json sweep_json(const analysis::Sweep& sweep);

}  // namespace oomless::report

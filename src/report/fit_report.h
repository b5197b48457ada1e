#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "plan/fitting.h"
#include "report/style.h"

namespace oomless::report {

// `plan_file` and `command` are as the user would type them.
std::string fit_text(const trace::Trace& trace, const analysis::Result& unplanned, const plan::Fitting& fitting,
                     const std::string& plan_file, const Style& style);
// Adds the keys of `fit` to a check's report.
void add_fit_json(nlohmann::ordered_json& report, const analysis::Result& unplanned, const plan::Fitting& fitting);

}  // namespace oomless::report

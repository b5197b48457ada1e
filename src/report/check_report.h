#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "analysis/result.h"
#include "report/style.h"

namespace oomless::report {

// "Does not fit on Quadro RTX 8000 (47.45 GiB). Fails in step 1, forward."
std::string verdict(const trace::Trace& trace, const analysis::Result& result);
std::string check_text(const trace::Trace& trace, const analysis::Result& result, const Style& style);
nlohmann::ordered_json check_json(const trace::Trace& trace, const analysis::Result& result);
// Indented, with a final newline; bytes that are not UTF-8 are replaced.
std::string json_text(const nlohmann::ordered_json& json);

}  // namespace oomless::report

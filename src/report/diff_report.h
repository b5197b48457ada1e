#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "analysis/diff.h"
#include "report/style.h"

namespace oomless::report {

std::string diff_text(const analysis::Diff& diff, std::string_view first, std::string_view second, const Style& style);
nlohmann::ordered_json diff_json(const analysis::Diff& diff);

}  // namespace oomless::report

// Reports as one self-contained page each.
#pragma once

#include <string>
#include <string_view>

#include "analysis/result.h"

namespace oomless::report {

std::string check_html(const trace::Trace& trace, const analysis::Result& result);

struct ComparedRun {
  std::string label;  // "Without the plan"
  const trace::Trace& trace;
  const analysis::Result& result;
};

// Two runs on one scale, under `text`, a terminal report without colour.
std::string comparison_html(std::string_view text, const ComparedRun& before, const ComparedRun& after);

// A terminal report without colour.
std::string text_html(std::string_view title, std::string_view text);

}  // namespace oomless::report

// What each reader is put through, by the fuzzer and by the seeded mutation test.
// A reader may refuse its input with UserError. Anything else is a fault.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "analysis/analyse.h"
#include "analysis/diff.h"
#include "base/error.h"
#include "plan/plan.h"
#include "report/check_report.h"
#include "report/html.h"
#include "report/log_report.h"
#include "seeds.h"
#include "trace/reader.h"
#include "trace/snapshot/snapshot.h"

namespace oomless::fuzz {

inline void report_on(const trace::Trace& trace) {
  const analysis::Result result = analysis::analyse(trace);
  if (result.devices.empty()) return;
  report::json_text(report::check_json(trace, result));
  report::check_html(trace, result);
  analysis::diff(trace, result.devices.front(), trace, result.devices.back());
  trace::export_snapshot(trace.processes[result.worst_device().process]);
}

// Whether the reader accepted the bytes.
inline bool read(std::string_view reader, const std::string& bytes) try {
  Input input = Input::of_bytes(bytes);
  if (reader == "text") {
    const oomlog::Log log = oomlog::read_log(input);
    report::text_html("log", report::log_text(log, {}));
    report::json_text(report::log_json(log));
  } else if (reader == "pickle") {
    report_on(trace::import_snapshot(input));
  } else if (reader == "trace") {
    report_on(trace::parse_trace(bytes));
  } else if (reader == "records") {
    report_on(trace::parse_trace(trace_file(bytes)));
  } else if (reader == "plan") {
    plan::plan_text(plan::parse_plan(bytes));
  } else {
    throw std::invalid_argument("The readers are text, pickle, trace, records and plan.");
  }
  return true;
} catch (const UserError&) {
  return false;
}

}  // namespace oomless::fuzz

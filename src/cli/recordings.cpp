#include "cli/recordings.h"

#include <fmt/format.h>

#include "analysis/analyse.h"
#include "base/error.h"
#include "trace/reader.h"
#include "trace/snapshot/pickle.h"
#include "trace/snapshot/snapshot.h"

namespace oomless::cli {
namespace {

constexpr std::size_t kHead = 64;

}  // namespace

bool is_recording(Input& input) {
  return trace::looks_like_pickle(input.peek(kHead)) || trace::looks_like_trace(input.peek(kHead));
}

CheckedRun read_recording(Input& input) {
  if (!is_recording(input)) {
    throw UserError(fmt::format("{} is {}. `oomless check --trace FILE` writes one.", input.name(),
                                input.peek(1).empty() ? "empty, not a trace" : "neither a snapshot nor a trace"));
  }
  CheckedRun run;
  run.trace = trace::looks_like_pickle(input.peek(kHead)) ? trace::import_snapshot(input)
                                                          : trace::parse_trace(input.read_rest());
  run.result = analysis::analyse(run.trace);
  if (run.result.devices.empty()) throw UserError(fmt::format("{} shows no use of a GPU.", input.name()));
  return run;
}

void require_distinct(const std::string& input, const std::vector<std::string>& outputs) {
  for (const std::string& output : outputs) {
    std::error_code missing;
    if (input != "-" && std::filesystem::equivalent(input, output, missing)) {
      throw UserError(fmt::format("Writing {} would replace the input. Choose another name.", output));
    }
  }
}

}  // namespace oomless::cli

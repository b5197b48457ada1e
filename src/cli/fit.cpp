#include <memory>

#include "base/error.h"
#include "base/files.h"
#include "cli/checked_run.h"
#include "cli/fitted_run.h"
#include "cli/options.h"

namespace oomless::cli::fit_command {
namespace {

struct Options {
  RunOptions run;
  OutputOptions output;
  std::string plan_file = "plan.json";
  PlanOptions means;
};

int fit(const Options& options) {
  std::vector<std::string> remarks;
  const launch::VirtualRun run = options.run.resolve(remarks);
  if (options.plan_file == "-")
    throw UserError("The plan must go to a file. --json - prints it as part of the report.");
  options.output.validate({{"-o", options.plan_file, FileKind::plan}});
  const plan::Means means = options.means.resolve();
  const FittedRun fitted = fit_run(run, check_run(run, remarks), means, remarks);
  const plan::Fitting& fitting = fitted.fitting;
  if (fitting.found) write_file(options.plan_file, plan::plan_text(fitting.proposal.plan));
  report_fit(fitted, options.plan_file, options.output);
  return fitting.found ? kYes : kNo;
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<Options>();
  options->run.declare(line);
  options->means.declare(line);
  line.option("-o,--output", "FILE", options->plan_file, "Where to write the plan (default: plan.json)");
  options->output.declare(line);
  return [options] { return fit(*options); };
}

const Registration kRegistration(20, "fit", "Find the cheapest plan that makes a command fit", declare);

}  // namespace
}  // namespace oomless::cli::fit_command

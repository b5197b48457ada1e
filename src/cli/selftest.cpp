#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "cli/fitted_run.h"
#include "cli/local_planner.h"
#include "cli/own_python.h"
#include "launch/real_run.h"
#include "launch/scratch.h"
#include "report/check_report.h"
#include "report/html.h"
#include "report/selftest_report.h"
#include "timeline/operator_time.h"

namespace oomless::cli::selftest_command {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Words = std::vector<std::string>;

// A deadlock must end, and so must a card on which everything crashes.
constexpr std::chrono::minutes kLongestProcess{4};
constexpr int kMostRestarts = 12;
constexpr int kEveryStep = 1'000'000;
constexpr double kShareOfTheNeed = 0.7;

struct Options {
  std::string python;
  OutputOptions output;
};

// Each needs under 4 GiB.
const std::vector<Words>& workloads() {
  static const std::vector<Words> all{{"diffusion_unet.py", "--batch", "4"},
                                      {"gpt2.py", "--batch", "2", "--length", "512", "--layers", "6"}};
  return all;
}

std::string last_words(const launch::Ending& ending) {
  if (ending.stopped) return "it did not end";
  const std::string output = ending.output.substr(0, ending.output.find_last_not_of('\n') + 1);
  const std::string line = output.substr(output.rfind('\n') + 1);
  return fmt::format("the process ended with status {}{}", ending.status,
                     line.starts_with("SELFTEST ") ? "" : ": " + line);
}

// Of the third step, by which time the optimizer has its state.
double step_seconds(const CheckedRun& run) {
  const trace::Process& process = run.trace.processes[run.result.worst_device().process];
  double seconds = 0;
  for (const trace::Op& op : process.ops) {
    if (process.events[op.event].step == 3) seconds += timeline::work_of(process, op, run.trace.card).seconds;
  }
  return seconds;
}

selftest::Workload prediction(const std::string& name, const CheckedRun& run, double seconds) {
  const analysis::Device& device = run.result.worst_device();
  return {.name = name,
          .predicted = {device.peak_allocated, device.peak_reserved, device.outside, seconds},
          .uncertainty = device.uncertainty};
}

class Selftest {
 public:
  Selftest(std::string python, const local::Cards& cards) : python_(std::move(python)) {
    findings_.driver = cards.all[cards.visible[0]];
    findings_.card = local::card_from(findings_.driver);
    findings_.is_virtual = cards.is_virtual;
    card_count_ = static_cast<int>(cards.visible.size());
  }

  selftest::Findings run() {
    const Clock::time_point began = Clock::now();
    run_cases();
    tell("Predicting the workspaces.");
    const launch::Ending ending = launch::record(virtual_run(cases_command({"--only-workspaces"}))).ending;
    if (!selftest::read_cases(ending.output, "", findings_.predictions))
      findings_.remarks.push_back(fmt::format("The workspaces were not predicted: {}.", last_words(ending)));
    for (const Words& workload : workloads()) {
      run_workload(workload);
      if (findings_.is_virtual) break;
    }
    if (findings_.is_virtual)
      findings_.remarks.emplace_back(
          "This tested the self-test: the card was oomless's own virtual one, so no time or rate is given.");
    findings_.seconds = std::chrono::duration<double>(Clock::now() - began).count();
    return findings_;
  }

 private:
  [[nodiscard]] launch::VirtualRun virtual_run(const Words& command) const {
    launch::VirtualRun run{command, findings_.card};
    run.card.capacity = findings_.driver.free;
    run.steps = kEveryStep;
    run.fast_forward = false;
    run.progress_label = "Predicting";
    run.extra_environment["CUDA_VISIBLE_DEVICES"] = "0";
    return run;
  }

  [[nodiscard]] Words cases_command(Words words) const {
    words.insert(words.begin(), {python_, "-m", "oomless.selftest"});
    if (findings_.is_virtual) words.emplace_back("--small");
    return words;
  }

  // The virtual card does real arithmetic only where the numbers matter.
  [[nodiscard]] launch::Ending on_card(const Words& command, const launch::Environment& variables,
                                       bool needs_values) const {
    if (findings_.is_virtual) {
      launch::VirtualRun run = virtual_run(command);
      run.card_count = card_count_;
      run.compute_all = run.all_ranks = needs_values;
      run.raise_oom = true;
      run.extra_environment = variables;
      if (variables.contains("OOMLESS_PLAN")) run.plan = variables.at("OOMLESS_PLAN");
      return launch::record(run).ending;
    }
    const Clock::time_point deadline = Clock::now() + kLongestProcess;
    return launch::Sandbox(false).run(
        {command, launch::with_injection(command, variables), false, [&] { return Clock::now() > deadline; }});
  }

  void run_cases() {
    tell(fmt::format("Measuring {}, and running every fix on it.", findings_.card.name));
    std::vector<selftest::Case>& cases = findings_.cases;
    for (int start = 0; start <= kMostRestarts; ++start) {
      const std::size_t before = cases.size();
      const launch::Ending ending =
          on_card(cases_command(before ? Words{"--after", cases.back().name} : Words{}), {}, true);
      if (selftest::read_cases(ending.output, last_words(ending), cases)) return;
      if (cases.empty()) {
        throw UserError(
            fmt::format("The self-test needs a Python that has a CUDA build of torch: name it with --python. "
                        "With {}, {}",
                        python_, last_words(ending)));
      }
      if (cases.size() == before) break;
    }
    findings_.complete = false;
    findings_.remarks.push_back(fmt::format("The cases after {} were not run.", cases.back().name));
  }

  void measure(selftest::Workload workload, const Words& command, const launch::Environment& variables) {
    const launch::Ending ending = on_card(command, variables, false);
    std::vector<selftest::Case> meters;
    selftest::read_cases(ending.output, "", meters);
    if (meters.empty()) {
      workload.error = last_words(ending);
    } else {
      const auto bytes = [&](const char* key) -> Bytes { return std::llround(meters[0].number(key)); };
      const Bytes others = findings_.driver.total - findings_.driver.free;
      workload.measured = {bytes("peak_allocated"), bytes("peak_reserved"), bytes("outside") - others,
                           meters[0].number("step_seconds")};
    }
    findings_.workloads.push_back(std::move(workload));
  }

  void run_workload(const Words& words) {
    tell(fmt::format("Predicting and running {}, without a plan and with one.", words[0]));
    Words command{python_, "-m", "oomless.selftest.meter", parts_folder() / "examples" / words[0], "--steps", "11"};
    command.insert(command.end(), words.begin() + 1, words.end());
    try {
      compare(words[0], command);
    } catch (const std::runtime_error& error) {
      findings_.workloads.push_back(
          {.name = words[0], .error = fmt::format("it could not be predicted: {}", error.what())});
    }
  }

  void compare(const std::string& name, const Words& command) {
    launch::VirtualRun run = virtual_run(command);
    const CheckedRun unplanned = check_run(run);
    const analysis::Device& device = unplanned.result.worst_device();
    if (!unplanned.result.fits || unplanned.result.too_close) {
      findings_.remarks.push_back(fmt::format("{} was left out, as it needs {} and {} is free.", name,
                                              format_bytes(device.required), format_bytes(device.capacity)));
      return;
    }
    const double seconds = step_seconds(unplanned);
    measure(prediction(name, unplanned, seconds), command, {});

    // A card that is too small is this one with a limit on the allocator.
    const auto limit = static_cast<Bytes>(kShareOfTheNeed * static_cast<double>(device.required - device.outside));
    run.card.capacity = limit + device.outside;
    const FittedRun fitted =
        fit_run(run, check_run(run), {.exact_only = true, .left_out = findings_.calibration().failed_fixes}, {});
    if (!fitted.fitting.found || !fitted.planned) {
      findings_.remarks.push_back(
          fmt::format("No plan was found for {} in {}.", name, format_bytes(run.card.capacity)));
      return;
    }
    const plan::Proposal& proposal = fitted.fitting.proposal;
    const launch::Scratch folder;
    write_file(folder.path() / "plan.json", plan::plan_text(proposal.plan));
    selftest::Workload planned = prediction(name, *fitted.planned, seconds * proposal.slowdown);
    for (const plan::Fix& fix : proposal.plan.fixes) {
      if (std::ranges::find(planned.fixes, fix.id) == planned.fixes.end()) planned.fixes.push_back(fix.id);
    }
    measure(planned, command,
            {{"OOMLESS_PLAN", folder.path() / "plan.json"}, {"SELFTEST_ALLOCATOR_BYTES", std::to_string(limit)}});
  }

  std::string python_;
  int card_count_ = 0;
  selftest::Findings findings_;
};

int run(Options options) {
  const local::Cards cards = local::read_cards();
  if (cards.visible.empty())
    throw UserError(fmt::format("The self-test needs a real NVIDIA GPU, and there is no GPU here: {}.", cards.absence));
  if (options.output.json.empty()) options.output.json = "oomless-selftest.json";
  options.output.validate();
  selftest::Findings findings = Selftest(options.python.empty() ? own_python() : options.python, cards).run();
  try {
    const fs::path file = local::keep_calibration(findings.driver, findings.calibration());
    findings.remarks.push_back(fmt::format("`oomless run` will use the calibration in {}", file.string()));
  } catch (const UserError& error) {
    findings.remarks.push_back(fmt::format("{} So `oomless run` stays uncalibrated.", error.what()));
  }
  options.output.write(
      report::selftest_text(findings, report::Style::for_stdout()) +
          report::paragraph("Every figure is in " + options.output.json),
      [&] { return report::json_text(report::selftest_json(findings)); },
      [&] { return report::text_html("oomless selftest", report::selftest_text(findings, {})); });
  return findings.passed() ? kYes : kNo;
}

Action declare(CommandLine& line) {
  const auto options = std::make_shared<Options>();
  line.option("--python", "PATH", options->python, "A Python that has a CUDA build of torch");
  options->output.declare(line);
  return [options] { return run(*options); };
}

const Registration kRegistration(85, "selftest", "Test the predictions and the fixes on this machine's GPU", declare);

}  // namespace
}  // namespace oomless::cli::selftest_command

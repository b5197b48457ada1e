#include "launch/virtual_run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "launch/access_log.h"
#include "launch/bytecode_cache.h"
#include "launch/progress.h"
#include "trace/description.h"
#include "trace/reader.h"

namespace oomless::launch {
namespace {

namespace fs = std::filesystem;
using trace::format::Question;

void prepend(Environment& environment, const std::string& variable, const fs::path& path) {
  std::string& value = environment[variable];
  value = value.empty() ? path.string() : path.string() + ":" + value;
}

// The driver and NVML are opened by name, and a wheel cannot hold links. Nor can LD_PRELOAD hold a space.
fs::path driver_links(const fs::path& folder) {
  fs::create_directories(folder);
  for (const char* name : {"libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"}) {
    fs::create_symlink(parts_folder() / "driver/libcuda.so.1", folder / name);
  }
  fs::create_symlink(parts_folder() / "driver/nvidia-smi", folder / "nvidia-smi");
  return folder;
}

Environment environment_for(const VirtualRun& run, const fs::path& folder) {
  Environment environment = current_environment();
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("OOMLESS_") && entry.first != "OOMLESS_SANDBOX";
  });
  const fs::path driver = driver_links(folder / "driver");
  std::string preloaded = driver / "libcuda.so.1";
  if (run.access_log) {
    fs::create_symlink(parts_folder() / "sandbox/liboomless_accesses.so", driver / "accesses.so");
    preloaded += ":" + (driver / "accesses.so").string();
    environment[kAccessLogVariable] = folder / "accesses";
  }
  prepend(environment, "LD_PRELOAD", preloaded);
  prepend(environment, "LD_LIBRARY_PATH", driver);
  environment.try_emplace("PATH", "/bin:/usr/bin");  // as execvp takes it
  prepend(environment, "PATH", driver);
  prepend(environment, "PYTHONPATH", parts_folder() / "python/inject");
  environment["OOMLESS_INJECT"] = parts_folder() / "python/inject";
  environment["OOMLESS_DRIVER"] = preloaded;
  const Card& card = run.card;
  environment["OOMLESS_CARDS"] =
      fmt::format("{} {} {} {} {} {} {} {}", run.card_count, card.capability, card.sm_count, card.threads_per_sm,
                  card.l2_bytes, card.capacity, card.context, card.name);
  environment["OOMLESS_TRACE"] = folder / "trace";
  environment["OOMLESS_STEPS"] = std::to_string(run.steps);
  environment["OOMLESS_QUICK"] = run.quick ? "1" : "0";
  environment["OOMLESS_WORK"] = std::to_string(run.work);
  environment["OOMLESS_ENDS_WHEN_FULL"] = run.ends_when_full ? "1" : "0";
  environment["OOMLESS_FAST_FORWARD"] = run.fast_forward ? "1" : "0";
  environment["OOMLESS_REFRESHES"] = run.refreshes ? "1" : "0";
  environment["OOMLESS_FULL_STEPS"] = fmt::format("{}", fmt::join(run.full_steps, " "));
  environment["OOMLESS_FULL_PASSES"] = fmt::format("{}", fmt::join(run.full_passes, " "));
  environment["OOMLESS_LAST_STEP"] = std::to_string(run.last_step);
  environment["OOMLESS_RAISE_OOM"] = run.raise_oom ? "1" : "0";
  environment["OOMLESS_COMPUTE_ALL"] = run.compute_all ? "1" : "0";
  environment["OOMLESS_STAND_IN"] = run.all_ranks ? "0" : "1";
  if (run.nodes) environment["OOMLESS_NODES"] = std::to_string(run.nodes);
  if (run.plan) environment["OOMLESS_PLAN"] = fs::absolute(*run.plan);
  environment["OOMLESS_EVENTS"] = folder / "events";
  environment["TRITON_LIBCUDA_PATH"] = driver;
  // Otherwise NCCL's watchdog thread frees buffers whenever it wakes, and the peak varies from run to run.
  environment["TORCH_NCCL_BLOCKING_WAIT"] = "1";
  environment.try_emplace("PYTHONHASHSEED", "0");
  environment.try_emplace("PYTHONUNBUFFERED", "1");
  environment.try_emplace("OMP_WAIT_POLICY", "PASSIVE");  // the arithmetic is small and seldom
  // Otherwise malloc keeps gigabytes of freed results, and of weights that have moved to the card.
  if (run.compute_all) environment.try_emplace("MALLOC_MMAP_THRESHOLD_", "1048576");
  for (const auto& [variable, value] : run.extra_environment) environment[variable] = value;
  return environment;
}

const trace::Note* find_note(const trace::Trace& trace, std::string_view kind) {
  for (const trace::Process& process : trace.processes) {
    const auto found = std::find_if(process.notes.begin(), process.notes.end(),
                                    [&](const trace::Note& note) { return note.kind == kind; });
    if (found != process.notes.end()) return &*found;
  }
  return nullptr;
}

void refuse_if_unjudgeable(const trace::Trace& trace) {
  if (const trace::Note* note = find_note(trace, "refused")) throw UserError(note->text);
  if (const trace::Note* note = find_note(trace, "not_computable")) {
    throw UserError(fmt::format("The virtual GPU cannot do real arithmetic for {}.", note->text));
  }
  if (find_note(trace, "no_agent")) {
    throw UserError(
        "PyTorch ran in a process that oomless could not observe. Python must honour PYTHONPATH: drop -I, -E or -S.");
  }
}

bool has_saved(const trace::Trace& trace) {
  return std::any_of(trace.processes.begin(), trace.processes.end(), [](const trace::Process& process) {
    return std::any_of(process.events.begin(), process.events.end(),
                       [](const trace::Event& event) { return event.phase == trace::Phase::save; });
  });
}

fs::path new_folder_in(const fs::path& parent) {
  std::string name = parent / "run-XXXXXX";
  if (!::mkdtemp(name.data())) throw UserError(fmt::format("Cannot make a folder in {}.", parent.string()));
  return name;
}

class Session {
 public:
  Session(const VirtualRun& run, Sandbox& sandbox)
      : run_(run),
        sandbox_(sandbox),
        folder_(new_folder_in(sandbox.exchange_folder())),
        environment_(environment_for(run, folder_)) {
    write_file(folder_ / "trace", trace::empty_trace_file({run.command, run.card, run.card_count, run.host_memory}));
  }
  ~Session() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  Recording record() {
    try {
      Recording recording = attempt(0, run_.resume ? "save" : run_.until);
      if (run_.resume && !recording.trace.truncated) {
        if (has_saved(recording.trace)) {
          recording = attempt(1, run_.until == "save" ? "" : run_.until);
        } else {
          recording.remarks.emplace_back("The script saved nothing, so there was nothing to resume from.");
        }
      }
      keep_files();
      return recording;
    } catch (const Interrupted& interruption) {
      keep_files();
      throw InterruptedRun{interruption, std::make_shared<trace::Trace>(trace::read_trace(folder_ / "trace"))};
    }
  }

 private:
  Recording attempt(int number, const std::string& until) {
    Progress progress(folder_ / "trace", number ? run_.progress_label + " the resumed run" : run_.progress_label,
                      !run_.show_output);
    progress.question() = run_.is_worth_following ? Question::open : Question::none;
    const auto should_stop = [&] {
      if (progress.question() == Question::asked)
        progress.question() = is_worth_following() ? Question::go_on : Question::stop;
      return progress.should_stop();
    };
    Command command{run_.command, environment_, run_.show_output, should_stop};
    command.environment["OOMLESS_ATTEMPT"] = std::to_string(number);
    command.environment["OOMLESS_UNTIL"] = until;
    command.environment["OOMLESS_MAILBOX"] = new_folder_in(folder_);
    const BytecodeCache bytecode(folder_ / "bytecode");
    bytecode.announce(command.environment);
    Ending ending = sandbox_.run(command);
    bytecode.keep_new_entries();
    if (!progress.abandoned() && (ending.stopped || ending.status == 0)) progress.finish();
    return {trace::read_trace(folder_ / "trace"), std::move(ending)};
  }

  [[nodiscard]] bool is_worth_following() const {
    try {
      return run_.is_worth_following(trace::read_trace(folder_ / "trace"));
    } catch (const UserError&) {  // other processes go on writing it
      return true;
    }
  }

  void keep_files() const {
    if (run_.trace_file) write_file(*run_.trace_file, trace::without_secrets(read_file(folder_ / "trace")));
    if (run_.events_file && fs::exists(folder_ / "events"))
      write_file(*run_.events_file, read_file(folder_ / "events"));
    if (!run_.access_log || !fs::exists(folder_ / "accesses")) return;
    const std::string earlier = fs::exists(*run_.access_log) ? read_file(*run_.access_log) : "";
    write_file(*run_.access_log, earlier + read_file(folder_ / "accesses"));
  }

  const VirtualRun& run_;
  Sandbox& sandbox_;
  fs::path folder_;
  Environment environment_;
};

}  // namespace

Recording record(const VirtualRun& run) {
  Sandbox sandbox(run.sandbox);
  return record(run, sandbox);
}

Recording record(const VirtualRun& run, Sandbox& sandbox) {
  if (run.trace_file) require_writable(*run.trace_file);
  Recording recording = Session(run, sandbox).record();
  if (const trace::Note* note = find_note(recording.trace, "needs_every_rank"); note && !run.all_ranks) {
    const std::string remark = fmt::format("Every rank was run, because {}.", note->text);
    VirtualRun with_all = run;
    with_all.all_ranks = true;
    recording = Session(with_all, sandbox).record();
    recording.remarks.push_back(remark);
  }
  refuse_if_unjudgeable(recording.trace);
  for (std::string& remark : sandbox.remarks()) recording.remarks.push_back(std::move(remark));
  return recording;
}

}  // namespace oomless::launch

#include "record/origin.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>

#include "record/python.h"
#include "record/torch_symbols.h"
#include "vgpu/machine.h"

namespace oomless::record {
namespace {

using python::api;
using python::Object;
using python::PyObject;

// The agent's `describe_code` answers with one of these.
enum class CodeKind : std::uint8_t { script, library, communication, fix };

struct Code {
  CodeKind kind = CodeKind::library;
  std::string file, function;
};

struct Forward {
  std::uint64_t sequence_end;  // its nodes have numbers below this
  Id op, frame, module;
};

struct ModuleFacts {
  std::string name, type;
  std::int64_t parent;
};

// Guarded by the GIL.
struct FrameTables {
  int generation = recorder_generation();
  std::map<std::tuple<const Code*, std::int64_t, Id>, Id> frames;
  // Each thread numbers its nodes from 0: the script's thread, and autograd's when it recomputes.
  std::array<std::vector<Forward>, 2> forwards;
  // DataParallel runs each replica in a new thread. By device.
  std::map<int, std::vector<Forward>> replica_forwards;
  std::uint64_t first_open_node = 0;  // the script's nodes before it belong to earlier passes
  bool backward_has_run = false;
  std::vector<Id> backward_frames;
  std::size_t modules_written = 0;
};

std::vector<ModuleFacts>* const modules = new std::vector<ModuleFacts>;
std::atomic<bool> python_is_usable{true};

FrameTables& frame_tables() {
  static auto* const instance = new FrameTables;
  if (instance->generation != recorder_generation()) *instance = {};
  return *instance;
}

const Code& code_of(const Object& frame) {
  static auto* const known = new std::unordered_map<PyObject*, Code>;
  Object code = frame.attribute(OOMLESS_NAME("f_code"));
  if (const auto found = known->find(code.get()); found != known->end()) return found->second;
  const Object facts = python::from_agent("describe_code")(code);
  Code result{static_cast<CodeKind>(facts[0].integer(1)), std::string(facts[1].text()), std::string(facts[2].text())};
  api.PyErr_Clear();
  return known->try_emplace(code.release(), std::move(result)).first->second;
}

Id frame_id(const Code& code, std::int64_t line, Id caller) {
  const auto key = std::tuple(&code, line, caller);
  if (const auto found = frame_tables().frames.find(key); found != frame_tables().frames.end()) return found->second;
  const Object file = Object::steal(api.PyUnicode_InternFromString(code.file.c_str()));
  const Object source = python::from_agent("source_line")(file, Object::number(line));
  api.PyErr_Clear();
  const std::string_view text = source.text();
  const LockedRecorder locked = recorder();
  const Id file_id = locked->intern(Tag::file, encode(code.file));
  return frame_tables().frames[key] = locked->append(Tag::frame, encode(file_id, line, caller, code.function, text));
}

// Frames of the script between the caller and the nearest anchor, innermost first.
std::vector<std::pair<const Code*, std::int64_t>> walk(const Anchor& anchor, Whereabouts& where) {
  std::vector<std::pair<const Code*, std::int64_t>> found;
  for (Object frame = Object::borrow(api.PyEval_GetFrame());
       frame && !frame.is_none() && frame.get() != anchor.python_frame;
       frame = frame.attribute(OOMLESS_NAME("f_back"))) {
    const Code& code = code_of(frame);
    if (found.empty() && code.kind == CodeKind::communication) where.origin.communication = true;
    if (found.empty() && code.kind == CodeKind::fix) where.inside_oomless = true;
    if (code.kind == CodeKind::script) found.emplace_back(&code, frame.attribute(OOMLESS_NAME("f_lineno")).integer());
  }
  return found;
}

const std::vector<Forward>& table_of(const Object& node, std::uint64_t number) {
  static PyObject* const built_in_backward = python::from_agent("built_in_backward").release();
  FrameTables& all = frame_tables();
  if (all.backward_frames.size() > 1) return all.forwards[1];
  if (!all.forwards[1].empty() && Object::borrow(built_in_backward)(node).is_true()) return all.forwards[1];
  const auto replica = all.replica_forwards.find(vgpu::current_device());
  if (replica == all.replica_forwards.end()) return all.forwards[0];
  const bool is_open =
      number >= all.first_open_node && !all.forwards[0].empty() && number < all.forwards[0].back().sequence_end;
  return is_open ? all.forwards[0] : replica->second;
}

std::vector<Forward>& table_for_new_node(std::uint64_t sequence) {
  static thread_local const bool is_main_thread = ::syscall(SYS_gettid) == ::getpid();
  FrameTables& all = frame_tables();
  if (!all.backward_frames.empty()) return all.forwards[1];
  if (!is_main_thread) return all.replica_forwards[vgpu::current_device()];
  if (std::exchange(all.backward_has_run, false) && !all.forwards[0].empty())
    all.first_open_node = std::min(all.forwards[0].back().sequence_end, sequence);
  return all.forwards[0];
}

const Forward* forward_of_running_node() {
  static PyObject* const ask = python::from_agent("current_autograd_node").release();
  const Object node = Object::borrow(ask)();
  if (node.is_none()) return nullptr;
  const auto number = static_cast<std::uint64_t>(node.attribute(OOMLESS_NAME("_sequence_nr"))().integer(-1));
  const std::vector<Forward>& forwards = table_of(node, number);
  api.PyErr_Clear();
  const auto found = std::partition_point(forwards.begin(), forwards.end(),
                                          [&](const Forward& forward) { return forward.sequence_end <= number; });
  return found == forwards.end() ? nullptr : &*found;
}

}  // namespace

Whereabouts whereabouts() {
  const Thread& thread = this_thread();
  const OpenCall open = thread.calls.empty() ? OpenCall{} : thread.calls.back();
  Whereabouts where{{kNone, open.anchor.frame, open.module}, open.call};
  const auto frames = walk(open.anchor, where);
  if (!frame_tables().backward_frames.empty()) {
    const Forward* forward = forward_of_running_node();
    if (forward) where.forward_op = forward->op;
    if (open.call == kNone) {
      // What `create_graph` builds belongs to the line that asked for it.
      const bool is_forwards = forward && frames.empty() && !torch::grad_enabled();
      where.origin.frame = is_forwards ? forward->frame : frame_tables().backward_frames.back();
      if (forward) where.origin.module = forward->module;
    }
  }
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    where.origin.frame = frame_id(*frame->first, frame->second, where.origin.frame);
  }
  return where;
}

void remember_forward(Id op, const Whereabouts& where) {
  Thread& thread = this_thread();
  const std::uint64_t sequence = torch::next_sequence_number();
  thread.last_op = op;
  if (std::exchange(thread.last_sequence, sequence) == sequence) return;
  std::vector<Forward>& forwards = table_for_new_node(sequence);
  if (!forwards.empty() && forwards.back().sequence_end >= sequence) forwards.clear();  // another thread took over
  forwards.push_back({sequence, op, where.origin.frame, where.origin.module});
}

void begin_backward() {
  const Id frame = whereabouts().origin.frame;
  frame_tables().backward_frames.push_back(frame);
  this_thread().calls.push_back({kNone, kNone, {api.PyEval_GetFrame(), frame}});
}

void end_backward() {
  frame_tables().backward_has_run = true;
  if (!frame_tables().backward_frames.empty()) frame_tables().backward_frames.pop_back();
  this_thread().calls.pop_back();
}

std::int64_t declare_module(std::string name, std::string type, std::int64_t parent_handle) {
  modules->push_back({std::move(name), std::move(type), parent_handle});
  return static_cast<std::int64_t>(modules->size()) - 1;
}

Id module_of(std::int64_t handle) {
  for (std::size_t& written = frame_tables().modules_written; written < modules->size(); ++written) {
    const ModuleFacts& module = (*modules)[written];
    recorder()->write(Tag::module, encode(module.name, module.type, module.parent));
  }
  return handle;
}

Origin origin_outside_operators() {
  if (!python_is_usable) return {};
  const int state = api.PyGILState_Ensure();
  const Origin origin = whereabouts().origin;
  api.PyGILState_Release(state);
  return origin;
}

void stop_asking_python() { python_is_usable = false; }

bool python_is_running() { return python_is_usable; }

}  // namespace oomless::record

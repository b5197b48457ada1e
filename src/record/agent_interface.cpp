// The functions that the agent calls. python/oomless/agent/native.py documents each.
#include <array>

#include "record/fast_forward.h"
#include "record/holders.h"
#include "record/host_memory.h"
#include "record/kernel.h"
#include "record/late_threads.h"
#include "record/origin.h"
#include "record/python_tensor.h"
#include "record/streams.h"
#include "record/torch_symbols.h"
#include "record/values.h"
#include "vgpu/api.h"
#include "vgpu/machine.h"

namespace oomless::record {
namespace {

using python::api;
using python::Object;
using python::PyObject;
using Arguments = const Object&;
using python::exported;

Object flag(bool value) { return Object::number(value); }

Tensor plain_tensor(const Object& tensor) {
  const PlainTensors plain;
  return read_tensor(tensor);
}

void encode_tensors(Recorder& recorder, Encoder& fields, const std::vector<Tensor>& tensors) {
  fields << static_cast<std::int64_t>(tensors.size());
  for (const Tensor& tensor : tensors) recorder.encode_tensor(fields, tensor);
}

// Other threads, such as a pin-memory thread or a store's server, may be needed by the ranks that still run.
void halt_if(const StopRule::Decision& decision) {
  if (!decision) return;
  fast_forward::conclude(true);
  python::from_agent("before_halt")();
  api.PyEval_SaveThread();
  halt(decision->reason);
}

Object attach(Arguments arguments) {
  python::set_agent(arguments[0]);
  const auto pointer = [&](std::size_t position) { return reinterpret_cast<void*>(arguments[position].integer()); };
  return flag(torch::watch_allocator() && streams::watch_pinned_allocator(pointer(4)) &&
              torch::watch_saved_tensors(pointer(1), pointer(2), pointer(3)));
}

Object identify(Arguments arguments) {
  const std::int64_t rank = arguments[0].integer();
  const Encoder fields = encode(rank, arguments[1].integer(), arguments[2].text(), arguments[3].text());
  recorder()->identify(static_cast<int>(rank), fields);
  return Object::none();
}

Object kernel(Arguments arguments) {
  return make_kernel(arguments[0], arguments[1], static_cast<KernelScope>(arguments[2].integer()));
}

Object declare(Arguments arguments) {
  return Object::number(
      declare_module(std::string(arguments[0].text()), std::string(arguments[1].text()), arguments[2].integer(kNone)));
}

Object call_depth(Arguments /*arguments*/) {
  return Object::number(static_cast<std::int64_t>(this_thread().calls.size()) + this_thread().op_depth);
}

Object begin_call(Arguments arguments) {
  if (this_thread().calls.empty()) holders::look_if_due(holders::Occasion::model_call);
  const Id module = module_of(arguments[0].integer());
  const Whereabouts where = whereabouts();
  if (recorder()->passing()) {
    this_thread().calls.push_back({kNone, module, {api.PyEval_GetFrame(), where.origin.frame}});
    return Object::none();
  }
  std::vector<std::pair<std::string, std::vector<Tensor>>> inputs;
  {
    const PlainTensors plain;
    const auto add = [&](std::string name, const Object& value) {
      collect_tensors(value, inputs.emplace_back(std::move(name), std::vector<Tensor>{}).second);
    };
    const Object positional = arguments[2];
    for (std::size_t position = 0; position < positional.size(); ++position) {
      add(std::to_string(position), positional[position]);
    }
    arguments[3].for_each_item([&](const Object& name, const Object& value) { add(std::string(name.text()), value); });
  }
  Encoder fields = encode(module, where.call, where.origin.frame, arguments[1].is_true(), torch::grad_enabled(),
                          static_cast<std::int64_t>(inputs.size()));
  void* python_frame = api.PyEval_GetFrame();
  {
    const LockedRecorder locked = recorder();
    for (const auto& [name, tensors] : inputs) encode_tensors(*locked, fields << name, tensors);
    locked->saw_module(module);
    this_thread().calls.push_back({locked->append(Tag::call, fields), module, {python_frame, where.origin.frame}});
  }
  return Object::none();
}

Object end_call(Arguments arguments) {
  const Id call = this_thread().calls.back().call;
  this_thread().calls.pop_back();
  if (call == kNone) return Object::none();
  std::vector<Tensor> outputs;
  {
    const PlainTensors plain;
    collect_tensors(arguments[0], outputs);
  }
  Encoder fields = encode(call);
  const LockedRecorder locked = recorder();
  encode_tensors(*locked, fields, outputs);
  locked->write(Tag::call_end, fields);
  return Object::none();
}

Object enter_phase(Arguments arguments) {
  const auto phase = static_cast<trace::Phase>(arguments[0].integer());
  if (phase == trace::Phase::save || phase == trace::Phase::load) fast_forward::before_file(phase);
  recorder()->enter(phase);
  return Object::none();
}

Object begin_backward_pass(Arguments /*arguments*/) {
  holders::look_if_due(holders::Occasion::backward);
  begin_backward();
  recorder()->backward_began();
  return Object::none();
}

Object end_backward_pass(Arguments /*arguments*/) {
  end_backward();
  recorder()->backward_returned();
  return Object::none();
}

Object count_backward(Arguments /*arguments*/) {
  const StopRule::Decision decision = recorder()->backward_ended();
  halt_if(decision);
  return Object::none();
}

Object count_step(Arguments /*arguments*/) {
  if (!recorder()->passing()) host::measure_the_rest();
  const StopRule::Decision decision = recorder()->step_ended();
  halt_if(decision);
  fast_forward::follow_pace();
  return Object::none();
}

Object count_pass(Arguments arguments) {
  const StopRule::Decision decision = recorder()->pass_ended(arguments[0].is_true());
  halt_if(decision);
  return Object::none();
}

Object tag(Arguments arguments) {
  const Tensor tensor = plain_tensor(arguments[0]);
  const Id module = module_of(arguments[2].integer(kNone));
  const auto role = static_cast<trace::Role>(arguments[1].integer());
  const Object name = arguments[3];
  if (tensor.on_device) recorder()->tag(tensor.address, role, module, name.text());
  return Object::none();
}

Object note(Arguments arguments) {
  const Object kind = arguments[0], text = arguments[1];
  const Tensor tensor = plain_tensor(arguments[3]);
  const Id module = module_of(arguments[4].integer(kNone)), frame = whereabouts().origin.frame;
  const LockedRecorder locked = recorder();
  const Block* block = tensor.on_device ? locked->block_at(tensor.address) : nullptr;
  locked->note(kind.text(), text.text(), arguments[2].integer(), frame, block ? block->id : kNone, module);
  return Object::none();
}

Object abandon_run(Arguments arguments) { abandon(arguments[0].text(), arguments[1].text()); }

Object truth_of(Arguments arguments) {
  return Object::number(static_cast<int>(values::summarise(plain_tensor(arguments[0])).truth));
}

Object make_unknown(Arguments arguments) {
  values::mark(plain_tensor(arguments[0]), {Truth::unknown});
  return Object::none();
}

Object disk_access(Arguments arguments) {
  streams::record_disk_access(plain_tensor(arguments[0]), arguments[1].is_true());
  return Object::none();
}

Object compute_all(Arguments arguments) {
  values::compute_all() = arguments[0].is_true();
  return Object::none();
}

Object emptied_cache(Arguments /*arguments*/) {
  for (int device = 0; vgpu::is_device(device); ++device) {
    if (vgpu::has_context(device)) recorder()->emptied_cache(vgpu::card_of(device));
  }
  return Object::none();
}

Object measure_host(Arguments /*arguments*/) {
  host::measure_the_rest();
  return Object::none();
}

Object exiting(Arguments /*arguments*/) {
  stop_asking_python();
  park_late_threads();
  recorder()->set_activity(trace::format::Activity::exited);
  return Object::none();
}

}  // namespace

// Fills a dictionary with the functions above. Returns null, or the name of what this Python lacks.
VGPU_API const char* oomless_export(PyObject* dictionary) {
  static auto definitions = std::to_array<python::MethodDefinition>({
      {"attach", exported<attach>},
      {"identify", exported<identify>},
      {"kernel", exported<kernel>},
      {"declare_module", exported<declare>},
      {"call_depth", exported<call_depth>},
      {"begin_call", exported<begin_call>},
      {"end_call", exported<end_call>},
      {"enter_phase", exported<enter_phase>},
      {"begin_backward", exported<begin_backward_pass>},
      {"end_backward", exported<end_backward_pass>},
      {"count_backward", exported<count_backward>},
      {"count_step", exported<count_step>},
      {"count_pass", exported<count_pass>},
      {"tag", exported<tag>},
      {"note", exported<note>},
      {"abandon", exported<abandon_run>},
      {"truth_of", exported<truth_of>},
      {"make_unknown", exported<make_unknown>},
      {"disk_access", exported<disk_access>},
      {"compute_all", exported<compute_all>},
      {"emptied_cache", exported<emptied_cache>},
      {"measure_host", exported<measure_host>},
      {"exiting", exported<exiting>},
  });
  if (const char* missing = python::load_api()) return missing;
  for (const auto table : {std::span<python::MethodDefinition>(definitions), fast_forward::agent_functions()}) {
    for (python::MethodDefinition& definition : table) {
      const Object function = Object::steal(api.PyCFunction_NewEx(&definition, nullptr, nullptr));
      api.PyDict_SetItemString(dictionary, definition.name, function.get());
    }
  }
  return nullptr;
}

// For processes without torch, and for a torch that cannot be used: plain C, as nothing is attached.
VGPU_API void oomless_abandon(const char* kind, const char* text) { abandon(kind, text); }

}  // namespace oomless::record

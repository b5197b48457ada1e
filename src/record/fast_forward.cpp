#include "record/fast_forward.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>

#include "record/python_tensor.h"
#include "record/torch_symbols.h"
#include "record/values.h"
#include "vgpu/api.h"
#include "vgpu/machine.h"

namespace oomless::record::fast_forward {
namespace {

using python::api;
using python::Object;
using Arguments = const Object&;
using python::exported;

// Recording an operator costs about as much as running it.
constexpr std::int64_t kWorkOfRecording = 1;
constexpr std::int64_t kWorkOfAFile = 256, kWorkOfAnExchange = 8;
// Extents that multiply to less are taken for a place or an option, and not for a size.
constexpr std::int64_t kLeastElements = 1024;

std::atomic<Collectives> collectives_now{Collectives::exchanged};
std::atomic<std::int64_t> exchanges{0};

std::uint64_t mixed(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

bool is_enabled() {
  static const bool enabled = recorder()->pace().enabled();
  return enabled;
}

// Returns whether the run is being passed over from here on.
bool saw(std::uint64_t signature, Id frame, Pace::Kind kind) {
  const auto is_unrecorded = [](const OpenCall& call) { return call.call == kNone; };
  const bool in_unrecorded_call = std::ranges::any_of(this_thread().calls, is_unrecorded);
  recorder()->saw(mixed(signature, frame), kind, in_unrecorded_call);
  follow_pace();
  return recorder()->passing();
}

std::uint64_t signature_of(const OperatorCall& call, std::size_t negligible_bytes) {
  auto hash = reinterpret_cast<std::uint64_t>(&call.op);
  for (const Tensor& tensor : call.tensors(~std::uint64_t{0})) {
    hash = mixed(hash, reinterpret_cast<std::uint64_t>(tensor.dtype) + tensor.requires_grad);
    if (tensor.bytes() < negligible_bytes) continue;
    for (const std::int64_t extent : tensor.shape) hash = mixed(hash, extent);
  }
  call.for_each_integer_list([&](const std::vector<std::int64_t>& numbers) {
    double elements = 1;
    for (const std::int64_t number : numbers) elements *= static_cast<double>(number);
    if (elements < kLeastElements) return;
    for (const std::int64_t number : numbers) hash = mixed(hash, number);
  });
  return mixed(hash, torch::grad_enabled());
}

Object looks_ahead(Arguments /*arguments*/) { return Object::number(recorder()->stop_rule().looks_ahead()); }
Object may_pass_over(Arguments /*arguments*/) { return Object::number(is_enabled()); }

Object passing(Arguments /*arguments*/) {
  const LockedRecorder locked = recorder();
  return Object::number(locked->passing() ? static_cast<int>(locked->pace().mode()) : 0);
}

Object repeats(Arguments arguments) {
  const Id frame = whereabouts().origin.frame;
  const bool passing = saw(arguments[0].integer(), frame, static_cast<Pace::Kind>(arguments[1].integer()));
  return Object::number(passing && !vgpu::capturing_graph());
}

Object begin_watch(Arguments /*arguments*/) { return Object::number(recorder()->begin_watch()); }

Object end_watch(Arguments arguments) {
  std::vector<Tensor> results;
  {
    const PlainTensors plain;
    collect_tensors(arguments[0], results);
  }
  const std::optional<std::int64_t> retained = recorder()->end_watch(results);
  return retained ? Object::number(*retained) : Object::none();
}

Object is_released(Arguments arguments) { return Object::number(recorder()->is_released(arguments[0].integer())); }

Object standing_in(Arguments arguments) {
  Thread& thread = this_thread();
  thread.computing = thread.standing_in = arguments[0].is_true();
  return Object::none();
}

Object withhold(Arguments arguments) {
  recorder()->withhold(arguments[0].integer(), static_cast<int>(arguments[1].integer()));
  return Object::none();
}

Object keep_gradients(Arguments arguments) {
  std::vector<Tensor> gradients;
  {
    const PlainTensors plain;
    collect_tensors(arguments[0], gradients);
  }
  const LockedRecorder locked = recorder();
  for (const Tensor& gradient : gradients) locked->keep_gradient(gradient);
  return Object::none();
}

Object release_stand_ins(Arguments /*arguments*/) {
  recorder()->release_stand_ins();
  return Object::none();
}

Object add_work(Arguments arguments) {
  recorder()->stop_rule().add_work(arguments[0].integer());
  return Object::none();
}

Object work_done(Arguments /*arguments*/) { return Object::number(recorder()->stop_rule().work()); }

Object ask_for_retake(Arguments /*arguments*/) {
  recorder()->pace().ask_for_retake();
  return Object::none();
}

Object percent_of_work(Arguments /*arguments*/) {
  return Object::number(static_cast<std::int64_t>(100 * recorder()->stop_rule().share_of_work()));
}

Object steps_ended(Arguments /*arguments*/) { return Object::number(recorder()->stop_rule().steps()); }

Object set_collectives(Arguments arguments) {
  return Object::number(static_cast<int>(collectives_now.exchange(static_cast<Collectives>(arguments[0].integer()))));
}

Object collectives_exchanged(Arguments /*arguments*/) { return Object::number(exchanges); }

Object has_settled(Arguments /*arguments*/) { return Object::number(shared_header() && shared_header()->settled); }

Object is_on_card(Arguments arguments) {
  const PlainTensors plain;
  const Tensor tensor = read_tensor(arguments[0]);
  return Object::number(tensor.on_device && recorder()->block_at(tensor.address));
}

Object times_written(Arguments arguments) {
  const PlainTensors plain;
  const Tensor tensor = read_tensor(arguments[0]);
  const LockedRecorder locked = recorder();
  const Block* block = tensor.on_device ? locked->block_at(tensor.address) : nullptr;
  return Object::number(block ? block->writes : 0);
}

Object retract_validation(Arguments /*arguments*/) {
  const LockedRecorder locked = recorder();
  locked->stop_rule().retract_validation();
  if (!locked->passing()) locked->note("not_validation", "");
  return Object::none();
}

Object conclude_run(Arguments /*arguments*/) {
  conclude(false);
  return Object::none();
}

}  // namespace

bool before_operator(const OperatorCall& call, const Whereabouts& where) {
  const std::vector<Tensor> written = where.inside_oomless ? std::vector<Tensor>{} : call.tensors(call.op.written);
  std::size_t negligible_bytes = 0;
  bool may_be_news = false;
  {
    const LockedRecorder locked = recorder();
    for (const Tensor& tensor : written) {
      if (Block* block = locked->block_at(tensor.address)) ++block->writes;
    }
    locked->stop_rule().add_work(1 + (locked->passing() ? 0 : kWorkOfRecording));
    negligible_bytes = locked->negligible_bytes();
    // A view takes no memory, and what backward does follows from forward.
    may_be_news = !call.op.is(Operator::kView) && !locked->in_backward();
    if (!may_be_news || !locked->pace().enabled()) return !locked->passing();
  }
  const bool trains = torch::grad_enabled() && std::ranges::any_of(call.tensors(call.op.read), &Tensor::requires_grad);
  return !saw(signature_of(call, negligible_bytes), where.origin.frame,
              trains ? Pace::Kind::training : Pace::Kind::other);
}

void after_operator(const OperatorCall& call, const std::vector<Tensor>& outputs) {
  const bool decides_shape = call.op.is(Operator::kDecidesShape);
  const bool to_host = call.op.is(Operator::kCopy) && !outputs.empty() && !outputs.front().on_device;
  if (!(decides_shape || to_host || call.op.is(Operator::kReturnsNumber))) return;
  if (!is_enabled() || this_thread().inside_oomless || recorder()->phase() == trace::Phase::save) return;
  const std::vector<Tensor> inputs = call.tensors(call.op.read);
  const auto is_known = [](const Tensor& input) {
    return input.on_device && input.dtype && values::summarise(input).truth == Truth::known;
  };
  const auto known = std::ranges::find_if(inputs, is_known);
  if (known == inputs.end()) return;
  const bool is_yes_or_no = !to_host && (inputs.size() > 1 || known->dtype->name == "bool");
  python::from_agent("read_true_value")(Object::number(decides_shape), Object::number(is_yes_or_no));
  api.PyErr_Clear();
}

void before_allocation(std::size_t bytes, const Origin& origin) {
  if (this_thread().computing || !is_enabled() || !python_is_running()) return;
  {
    const LockedRecorder locked = recorder();
    locked->stop_rule().add_work(1);
    if (locked->in_backward() || bytes < locked->negligible_bytes()) return;
  }
  const int state = api.PyGILState_Ensure();
  saw(bytes, origin.frame, Pace::Kind::other);
  api.PyGILState_Release(state);
}

void before_file(trace::Phase phase) {
  recorder()->stop_rule().add_work(kWorkOfAFile);
  if (is_enabled()) saw(static_cast<std::uint64_t>(phase), whereabouts().origin.frame, Pace::Kind::other);
}

void follow_pace() {
  if (!recorder()->must_resume()) return;
  python::from_agent("drop_stand_ins")();
  api.PyErr_Clear();
  recorder()->resume();
}

void conclude(bool stopped) {
  recorder()->pace().record_from_here();
  follow_pace();
  recorder()->conclude(stopped);
}

Collectives collectives() { return collectives_now; }

void count_exchange() {
  ++exchanges;
  recorder()->stop_rule().add_work(kWorkOfAnExchange);
}

std::span<python::MethodDefinition> agent_functions() {
  static auto definitions = std::to_array<python::MethodDefinition>({
      {"looks_ahead", exported<looks_ahead>},
      {"may_pass_over", exported<may_pass_over>},
      {"passing", exported<passing>},
      {"repeats", exported<repeats>},
      {"begin_watch", exported<begin_watch>},
      {"end_watch", exported<end_watch>},
      {"is_released", exported<is_released>},
      {"standing_in", exported<standing_in>},
      {"withhold", exported<withhold>},
      {"keep_gradients", exported<keep_gradients>},
      {"release_stand_ins", exported<release_stand_ins>},
      {"add_work", exported<add_work>},
      {"work_done", exported<work_done>},
      {"ask_for_retake", exported<ask_for_retake>},
      {"percent_of_work", exported<percent_of_work>},
      {"steps_ended", exported<steps_ended>},
      {"set_collectives", exported<set_collectives>},
      {"collectives_exchanged", exported<collectives_exchanged>},
      {"has_settled", exported<has_settled>},
      {"is_on_card", exported<is_on_card>},
      {"times_written", exported<times_written>},
      {"retract_validation", exported<retract_validation>},
      {"conclude", exported<conclude_run>},
  });
  return definitions;
}

}  // namespace oomless::record::fast_forward

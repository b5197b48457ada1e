#include "trace/process_builder.h"

#include <algorithm>
#include <bit>

#include "base/secrets.h"
#include "trace/gaps.h"
#include "trace/stream_records.h"

namespace oomless::trace {
namespace {

using format::Tag;
using Kind = Event::Kind;

// Above any address space, and far enough below 2^63 that no analysis overflows.

template <class Table>
Id next_index(const Table& table) {
  return static_cast<Id>(table.size());
}

template <class Enum, class Names>
Enum read_enum(Decoder& fields, const Names& names) {
  return static_cast<Enum>(fields.index(names));
}

// Each step's end begins the next forward pass. After the last step of a finished script there is none.
void mark_after_training(Process& process) {
  if (std::ranges::count(process.notes, "finished", &Note::kind) == 0) return;
  const auto trains = [&](const Event& event) {
    return steps_ended_at(process, event) || event.phase == Phase::backward;
  };
  const auto last = std::find_if(process.events.rbegin(), process.events.rend(), trains);
  if (last == process.events.rend() || !steps_ended_at(process, *last)) return;
  for (auto event = last.base(); event != process.events.end(); ++event) {
    if (event->phase == Phase::forward) event->phase = Phase::after_training;
  }
}

}  // namespace

Id ProcessBuilder::add_event(Kind kind, Id index, int device, Bytes bytes) {
  process_.events.push_back({kind, phase_, static_cast<std::int16_t>(device), step_, index, bytes});
  return next_index(process_.events) - 1;
}

std::vector<Tensor> ProcessBuilder::read_tensors(Decoder& fields) {
  std::vector<Tensor> tensors(fields.length());
  for (Tensor& tensor : tensors) {
    tensor = {fields.optional_index(process_.blocks), fields.optional_index(process_.layouts),
              fields.number(0, kLargestSize), fields.flag()};
    if (tensor.block == kNone) continue;
    if (tensor.layout == kNone) damaged("a tensor has memory but no shape");
    Id& first_layout = process_.blocks[tensor.block].layout;
    if (first_layout == kNone) first_layout = tensor.layout;
  }
  return tensors;
}

Argument ProcessBuilder::read_argument(Decoder& fields) {
  Argument argument{static_cast<Argument::Kind>(fields.number(0, static_cast<int>(format::Value::other)))};
  if (argument.kind == Argument::Kind::tensor || argument.kind == Argument::Kind::tensors) {
    argument.tensors = read_tensors(fields);
  } else {
    argument.integers = fields.numbers();
  }
  const bool single = argument.kind == Argument::Kind::tensor || argument.kind == Argument::Kind::integer ||
                      argument.kind == Argument::Kind::real;
  if (single && argument.tensors.size() + argument.integers.size() != 1) damaged("an argument has no value");
  if (argument.kind == Argument::Kind::real) {
    argument.real = std::bit_cast<double>(argument.integers.front());
    argument.integers.clear();
  }
  return argument;
}

void ProcessBuilder::add_layout(Decoder& fields) {
  Layout layout{std::string(fields.text()), static_cast<int>(fields.number(1, 16)), fields.numbers(), fields.numbers()};
  if (layout.shape.size() != layout.strides.size()) damaged("a shape and its strides differ in length");
  double elements = 1;
  for (std::size_t axis = 0; axis < layout.shape.size(); ++axis) {
    elements *= static_cast<double>(std::max<std::int64_t>(layout.shape[axis], 1));
    if (layout.shape[axis] < 0 || layout.strides[axis] < 0 || elements > 0x1p58) damaged("a shape is impossible");
  }
  process_.layouts.push_back(std::move(layout));
}

void ProcessBuilder::add_operator(Decoder& fields) {
  Operator& op = process_.operators.emplace_back(Operator{std::string(fields.text())});
  op.argument_names.resize(fields.length());
  for (std::string& name : op.argument_names) name = fields.text();
  op.written = fields.number();
  op.view = fields.flag();
  op.random = fields.flag();
  op.pointwise = fields.flag();
}

void ProcessBuilder::add_allocation(Decoder& fields) {
  Block block{fields.device(), static_cast<std::uint64_t>(fields.number()), fields.number(),
              fields.number(1, kLargestSize), fields.number(1, kLargestSize)};
  block.op = fields.optional_index(process_.ops);
  block.frame = fields.optional_index(process_.frames);
  block.module = fields.optional_index(process_.modules);
  block.role = read_enum<Role>(fields, kRoleNames);
  if ((live_bytes_ += block.size) > kLargestSize) damaged("more is allocated than can be addressed");
  const Id id = next_index(process_.blocks);
  block.allocated = add_event(Kind::allocate, id, block.device, block.size);
  if (const auto failure = granted_failures_.extract(block.device)) process_.failures[failure.mapped()].block = id;
  process_.blocks.push_back(std::move(block));
}

void ProcessBuilder::add_role(Decoder& fields) {
  Block& block = process_.blocks[fields.index(process_.blocks)];
  block.role = read_enum<Role>(fields, kRoleNames);
  if (const Id module = fields.optional_index(process_.modules); module != kNone) block.module = module;
  block.name = fields.text();
  block.optional = fields.flag();
}

void ProcessBuilder::add_failure(Decoder& fields) {
  Failure failure{fields.device(), fields.bytes(), fields.number(0, kLargestSize), fields.number(0, kLargestSize)};
  failure.frame = fields.optional_index(process_.frames);
  failure.op = fields.optional_index(process_.ops);
  if (fields.flag()) granted_failures_[failure.device] = next_index(process_.failures);
  failure.event = add_event(Kind::failure, next_index(process_.failures), failure.device, failure.requested);
  process_.failures.push_back(failure);
}

void ProcessBuilder::add_op(Decoder& fields) {
  Op op{fields.index(process_.operators)};
  op.frame = fields.optional_index(process_.frames);
  op.call = fields.optional_index(process_.calls);
  op.forward = fields.optional_index(process_.ops);
  op.grad_enabled = fields.flag();
  op.arguments.resize(fields.length());
  for (Argument& argument : op.arguments) argument = read_argument(fields);
  op.event = add_event(Kind::op, next_index(process_.ops));
  process_.ops.push_back(std::move(op));
}

void ProcessBuilder::add_call(Decoder& fields) {
  Call call{fields.index(process_.modules), fields.optional_index(process_.calls),
            fields.optional_index(process_.frames)};
  call.training = fields.flag();
  call.grad_enabled = fields.flag();
  call.inputs.resize(fields.length());
  for (CallArgument& input : call.inputs) input = {std::string(fields.text()), read_tensors(fields)};
  call.first_op = next_index(process_.ops);
  call.begin = add_event(Kind::call_begin, next_index(process_.calls));
  process_.calls.push_back(std::move(call));
}

// One pair of notes stands for all that was passed over between two recorded events.
void ProcessBuilder::pass_over(Decoder& fields) {
  constexpr int kMostSteps = 1 << 26;
  std::vector<Note>& notes = process_.notes;
  const bool goes_on = notes.size() > 1 && notes.back().event + 1 == process_.events.size() &&
                       notes.back().kind == kPassedBackward && notes[notes.size() - 2].kind == kPassedSteps;
  for (const std::string_view kind : {kPassedSteps, kPassedBackward}) {
    if (!goes_on) notes.push_back({std::string(kind), "", 0, add_event(Kind::note, next_index(notes))});
  }
  const std::int64_t steps = fields.number(0, 1);
  notes[notes.size() - 2].value += steps;
  notes.back().value += fields.number(0, 1);
  if ((step_ += static_cast<int>(steps)) > kMostSteps) damaged("it has too many steps");
}

void ProcessBuilder::add(Tag tag, Decoder fields) {
  switch (tag) {
    case Tag::process:
      process_.pid = static_cast<int>(fields.number(0, INT32_MAX));
      process_.attempt = static_cast<int>(fields.number(0, 1));
      process_.began = fields.number();
      break;
    case Tag::identity:
      process_.rank = static_cast<int>(fields.number(-1, 1 << 20));
      process_.stands_for = static_cast<int>(fields.number(1, 1024));
      process_.torch_version = fields.text();
      process_.allocator_settings = fields.text();
      break;
    case Tag::file:
      files_.emplace_back(fields.text());
      break;
    case Tag::frame: {
      Frame frame{files_[fields.index(files_)]};
      frame.line = static_cast<int>(fields.number(-1, INT32_MAX));
      frame.caller = fields.optional_index(process_.frames);
      frame.function = fields.text();
      frame.source = masked(fields.text());
      process_.frames.push_back(std::move(frame));
      break;
    }
    case Tag::layout:
      return add_layout(fields);
    case Tag::operator_:
      return add_operator(fields);
    case Tag::module:
      process_.modules.push_back(
          {std::string(fields.text()), std::string(fields.text()), fields.optional_index(process_.modules)});
      break;
    case Tag::allocate:
      return add_allocation(fields);
    case Tag::free: {
      const Id id = fields.index(process_.blocks);
      Block& block = process_.blocks[id];
      if (block.freed != kNone) damaged("a block is freed twice");
      live_bytes_ -= block.size;
      block.freed = add_event(Kind::free, id, block.device, block.size);
      break;
    }
    case Tag::role:
      return add_role(fields);
    case Tag::reserve: {
      const int device = fields.device();
      add_event(Kind::reserve, kNone, device, fields.number(0, kLargestSize));
      break;
    }
    case Tag::outside:
    case Tag::workspace: {
      const int device = fields.device();
      const bool outside = tag == Tag::outside;
      const auto index = static_cast<Id>(fields.number(0, outside ? static_cast<int>(Outside::direct) : INT32_MAX));
      const Bytes most = outside ? Bytes{1} << 40 : kLargestSize;
      add_event(outside ? Kind::outside : Kind::workspace, index, device, fields.number(outside ? -most : 1, most));
      break;
    }
    case Tag::empty_cache:
      add_event(Kind::empty_cache, kNone, fields.device());
      break;
    case Tag::failure:
      return add_failure(fields);
    case Tag::host: {
      const Bytes bytes = fields.number(0, kLargestSize);
      add_event(Kind::host, static_cast<Id>(fields.number(0, kLargestSize) / kMiB), -1, bytes);
      break;
    }
    case Tag::op:
      return add_op(fields);
    case Tag::op_outputs: {
      const Id op = fields.index(process_.ops);
      process_.ops[op].outputs = read_tensors(fields);
      break;
    }
    case Tag::saved: {
      const Id op = fields.index(process_.ops), block = fields.index(process_.blocks);
      process_.ops[op].saved.push_back(block);
      if (process_.blocks[block].first_saver == kNone) process_.blocks[block].first_saver = op;
      break;
    }
    case Tag::call:
      return add_call(fields);
    case Tag::call_end: {
      const Id id = fields.index(process_.calls);
      Call& call = process_.calls[id];
      call.outputs = read_tensors(fields);
      call.end_op = next_index(process_.ops);
      call.end = add_event(Kind::call_end, id);
      break;
    }
    case Tag::phase:
      phase_ = read_enum<Phase>(fields, kPhaseNames);
      add_event(Kind::phase);
      break;
    case Tag::backward_end:
      add_event(Kind::backward_end);
      break;
    case Tag::step_end:
      add_event(Kind::step_end);
      ++step_;
      break;
    case Tag::note: {
      Note note{std::string(fields.text()), masked(fields.text()), fields.number()};
      note.frame = fields.optional_index(process_.frames);
      note.block = fields.optional_index(process_.blocks);
      note.module = fields.optional_index(process_.modules);
      note.event = add_event(Kind::note, next_index(process_.notes));
      process_.notes.push_back(std::move(note));
      break;
    }
    case Tag::stream:
      return add_stream(process_, fields);
    case Tag::stream_call:
      return add_stream_call(process_, fields);
    case Tag::stop:
      process_.stop_reason = fields.text();
      break;
    case Tag::passed_over:
      return pass_over(fields);
  }
}

Process ProcessBuilder::finish(std::int64_t ended) && {
  process_.ended = ended;
  for (Call& call : process_.calls) {
    if (call.end == kNone) call.end_op = next_index(process_.ops);
  }
  mark_after_training(process_);
  return std::move(process_);
}

}  // namespace oomless::trace

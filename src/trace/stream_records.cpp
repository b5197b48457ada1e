#include "trace/stream_records.h"

namespace oomless::trace {
namespace {

constexpr Bytes kAboveEveryAddress = Bytes{1} << 57;

Operand read_operand(const Process& process, Decoder& fields) {
  const auto memory = static_cast<Memory>(fields.number(0, static_cast<int>(Memory::pageable)));
  if (memory == Memory::none) return {};
  return {memory, fields.optional_index(process.blocks), fields.optional_index(process.layouts),
          fields.number(0, kAboveEveryAddress), fields.number(0, kLargestSize)};
}

bool needs_a_stream(Request request) {
  return request <= Request::stream_waits || request == Request::wait_for_stream || request == Request::wait_for_card ||
         request == Request::poll_stream;
}

}  // namespace

void add_stream(Process& process, Decoder& fields) {
  process.streams.push_back({fields.device(), fields.flag(), fields.flag()});
}

void add_stream_call(Process& process, Decoder& fields) {
  const std::int64_t request = fields.number(0, UINT8_MAX);
  if (request > static_cast<int>(Request::disk_access)) return;  // of a later release
  StreamCall call{static_cast<Request>(request), fields.flag(), static_cast<Id>(process.events.size())};
  call.stream = needs_a_stream(call.request) ? fields.index(process.streams) : fields.optional_index(process.streams);
  call.op = fields.optional_index(process.ops);
  call.frame = fields.optional_index(process.frames);
  call.marker = fields.number();
  call.source = read_operand(process, fields);
  call.target = read_operand(process, fields);
  process.stream_calls.push_back(call);
}

}  // namespace oomless::trace

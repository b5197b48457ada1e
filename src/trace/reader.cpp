#include "trace/reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/files.h"
#include "trace/description.h"
#include "trace/process_builder.h"

namespace oomless::trace {
namespace {

constexpr std::size_t kMostProcesses = 1 << 16;

template <class T>
T field_at(std::string_view bytes, std::size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

struct Part {
  ProcessBuilder builder;
  std::int64_t ended = 0;
};

// `whole`: the file did not end inside these records.
void read_records(std::string_view records, bool whole, ProcessBuilder& builder) {
  for (Decoder stream(records); !stream.done();) {
    std::int64_t tag = 0;
    std::string_view fields;
    try {
      tag = stream.number(1, UINT8_MAX);
      fields = stream.text();
    } catch (const UserError&) {
      if (whole) throw;
      return;
    }
    builder.add(static_cast<format::Tag>(tag), Decoder(fields));
  }
}

}  // namespace

bool looks_like_trace(std::string_view first_bytes) { return first_bytes.starts_with(format::kMagic); }

Trace parse_trace(std::string_view content) {
  using format::Chunk;
  using format::Header;
  if (!looks_like_trace(content))
    throw UserError("This is not an oomless trace. `oomless check --trace FILE` makes one.");
  if (content.size() < format::kPage) damaged("it ends inside its header");
  const auto version = field_at<std::uint32_t>(content, offsetof(Header, version));
  if (version != format::kVersion) {
    throw UserError(fmt::format("The trace has format {}, and this oomless reads format {}. Upgrade oomless.", version,
                                format::kVersion));
  }
  Trace trace;
  read_description(content.substr(format::kPage, field_at<std::uint32_t>(content, offsetof(Header, description_bytes))),
                   trace);

  std::map<std::uint32_t, Part> parts;
  const auto end = field_at<std::uint64_t>(content, offsetof(Header, end));
  auto at = field_at<std::uint64_t>(content, offsetof(Header, first_chunk));
  trace.truncated = content.size() < end || field_at<std::uint32_t>(content, offsetof(Header, unfinished));
  while (at < content.size() && content.size() - at >= sizeof(Chunk)) {
    const auto magic = field_at<std::uint32_t>(content, at + offsetof(Chunk, magic));
    if (magic == 0) {  // claimed by a process that was killed before it wrote
      at += format::kPage;
      continue;
    }
    const auto size = field_at<std::uint32_t>(content, at + offsetof(Chunk, size));
    const auto used = field_at<std::uint32_t>(content, at + offsetof(Chunk, used));
    if (magic != format::kChunkMagic || size < sizeof(Chunk) || used > size - sizeof(Chunk)) {
      damaged(fmt::format("no chunk starts at byte {}", at));
    }
    Part& part = parts[field_at<std::uint32_t>(content, at + offsetof(Chunk, process))];
    if (parts.size() > kMostProcesses) damaged("it has too many processes");
    part.ended = field_at<std::int64_t>(content, at + offsetof(Chunk, last_written));
    const std::string_view records = content.substr(at + sizeof(Chunk), used);
    read_records(records, records.size() == used, part.builder);
    at += size;
  }

  for (auto& [number, part] : parts) trace.processes.push_back(std::move(part.builder).finish(part.ended));
  // Ranks start in any order, and a result should not depend on it.
  std::stable_sort(trace.processes.begin(), trace.processes.end(), [](const Process& left, const Process& right) {
    return std::pair(left.attempt, left.rank) < std::pair(right.attempt, right.rank);
  });
  return trace;
}

Trace read_trace(const std::filesystem::path& path) { return parse_trace(read_file(path)); }

}  // namespace oomless::trace

#include "oomlog/traceback.h"

#include <optional>

#include "base/strings.h"
#include "trace/stack_hints.h"

namespace oomless::oomlog {
namespace {

constexpr std::size_t kMaxFrames = 300, kMaxLinesInFrame = 40, kMaxText = 300;

std::string kept(std::string_view text) { return std::string(trimmed(text, " \t|").substr(0, kMaxText)); }

std::string function_name(std::string_view text) {
  text = trimmed(text);
  return kept(text.substr(0, text.find_first_of(" (|\"")));
}

// File "train.py", line 12, in main
std::optional<Frame> python_frame(std::string_view line) {
  const std::size_t start = line.find("File \"");
  const std::size_t end = start == std::string_view::npos ? std::string_view::npos : line.find("\", line ", start + 6);
  if (end == std::string_view::npos) return std::nullopt;
  std::string_view rest = line.substr(end + 8);
  Frame frame{.file = kept(trimmed(line.substr(start + 6, end - start - 6), "\""))};
  frame.line = std::max(consume_number(rest), 0);
  if (consume(rest, ", in ")) frame.function = function_name(rest);
  return frame;
}

// Cell In[3], line 5
std::optional<Frame> cell_frame(std::string_view line) {
  const std::size_t start = line.find("Cell In");
  const std::size_t end = start == std::string_view::npos ? std::string_view::npos : line.find("], line ", start);
  if (end == std::string_view::npos) return std::nullopt;
  std::string_view rest = line.substr(end + 8);
  Frame frame{.file = kept(line.substr(start, end + 1 - start))};
  frame.line = std::max(consume_number(rest), 0);
  if (consume(rest, ", in ")) frame.function = function_name(rest);
  return frame;
}

// "File a.py:12, in f(x)", "a.py in f(x)", "<ipython-input-3> in f()", "| a.py:12 in f |" and "a.py:12: in f"
std::optional<Frame> short_frame(std::string_view line) {
  const std::size_t in = line.find(" in ");
  if (in == std::string_view::npos) return std::nullopt;
  std::string_view place = trimmed(line.substr(0, in), " ,:");
  place = place.substr(place.find_last_of(" \"") + 1);
  Frame frame;
  if (const std::size_t colon = place.rfind(".py:"); colon != std::string_view::npos) {
    std::string_view number = place.substr(colon + 4);
    frame.line = std::max(consume_number(number), 0);
    place = place.substr(0, colon + 3);
  }
  if (!place.ends_with(".py") && !place.starts_with("<ipython-input")) return std::nullopt;
  frame.file = kept(place);
  frame.function = function_name(line.substr(in + 4));
  return frame;
}

// IPython and rich show several lines, and point at one.
void read_marked_source(Frame& frame, const std::vector<std::string_view>& body) {
  for (auto line = body.rbegin(); line != body.rend(); ++line) {
    for (const std::string_view arrow : {"-> ", "\xe2\x9d\xb1 "}) {
      const std::size_t at = line->find(arrow);
      if (at == std::string_view::npos) continue;
      std::string_view rest = trimmed(line->substr(at + arrow.size()));
      if (const int number = consume_number(rest); number > 0) {
        frame.line = number;
        frame.source = kept(rest);
        return;
      }
    }
  }
}

// `body` holds the lines under `line`, last first.
std::optional<Frame> read_frame(std::string_view line, const std::vector<std::string_view>& body) {
  std::optional<Frame> frame = python_frame(line);
  if (frame) {
    if (!body.empty()) frame->source = kept(without_shared_prefix(body.back(), line.substr(0, line.find("File \""))));
    return frame;
  }
  frame = cell_frame(line);
  if (!frame) frame = short_frame(line);
  if (!frame) return frame;
  read_marked_source(*frame, body);
  if (frame->source.empty() && !body.empty() && contains(line, ": in ")) frame->source = kept(body.back());
  return frame;
}

const Frame* innermost_not(const std::vector<Frame>& frames, bool (*excluded)(std::string_view)) {
  const auto found = std::find_if(frames.rbegin(), frames.rend(), [&](const Frame& at) {
    return !excluded(at.file) && !trace::relays_operators(at.function);
  });
  return found == frames.rend() ? nullptr : &*found;
}

}  // namespace

std::vector<Frame> traceback_before(const std::vector<Passage::Line>& lines, std::size_t message, std::size_t first) {
  std::vector<Frame> frames;
  std::vector<std::string_view> body;
  for (std::size_t at = message; at-- > first && frames.size() < kMaxFrames && body.size() < kMaxLinesInFrame;) {
    if (lines[at].writer != lines[message].writer) continue;
    const std::string_view line = lines[at].text;
    // DataParallel and DataLoader print the worker's traceback under the caller's.
    if (contains(line, "Traceback (most recent") && !contains(line, "Original Traceback")) break;
    if (std::optional<Frame> frame = read_frame(line, body)) {
      frames.push_back(std::move(*frame));
      body.clear();
    } else if (frames.empty() && body.size() > 3 && contains(line, "Error: ")) {
      break;  // the frames above are another exception's
    } else {
      body.push_back(line);
    }
  }
  std::reverse(frames.begin(), frames.end());
  return frames;
}

const Frame* Error::innermost_outside_torch() const { return innermost_not(traceback, trace::is_torch_file); }

const Frame* Error::innermost_outside_libraries() const { return innermost_not(traceback, trace::is_library_file); }

analysis::Place Error::place() const {
  const Frame *innermost = innermost_outside_torch(), *own = innermost_outside_libraries();
  if (!innermost) return {};
  analysis::Place place{innermost->file, innermost->source, innermost->line};
  if (own && own != innermost) place.caller = {own->file, own->source, own->line};
  return place;
}

}  // namespace oomless::oomlog

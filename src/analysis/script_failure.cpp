#include "analysis/script_failure.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <sstream>

#include "analysis/analyse.h"

namespace oomless::analysis {
namespace {

using trace::kNone;
using trace::Note;

struct TracebackFrame {
  std::string file, function;
  std::int64_t line = 0;
  std::vector<std::string> lines;  // the failing one, then those above it
};

TracebackFrame traceback_frame(const Note& note) {
  TracebackFrame frame{.line = note.value};
  std::istringstream text(note.text);
  std::getline(std::getline(text, frame.file), frame.function);
  for (std::string line; std::getline(text, line);) frame.lines.push_back(line);
  return frame;
}

std::vector<std::string> names_in(std::string_view code) {
  std::vector<std::string> names(1);
  for (const unsigned char letter : code) {
    if (std::isalnum(letter) || letter == '_') {
      names.back() += static_cast<char>(letter);
    } else if (!names.back().empty()) {
      names.emplace_back();
    }
  }
  std::erase(names, "");
  return names;
}

// The guess was read on the failing line, or in the condition just above it, or into a variable that is used there.
bool leads_to(const trace::Frame& guess, const TracebackFrame& failure) {
  const std::int64_t distance = failure.line - guess.line;
  if (guess.file != failure.file || guess.function != failure.function || distance < 0) return false;
  const std::vector<std::string> words = names_in(guess.source);
  const bool condition = !words.empty() && (words[0] == "if" || words[0] == "elif" || words[0] == "while");
  if (distance == 0 || (condition && distance <= 3)) return true;
  const std::size_t equals = guess.source.find(" = ");
  if (equals == std::string::npos) return false;
  const std::vector<std::string> assigned = names_in(guess.source.substr(0, equals));
  for (std::size_t back = 0; back < failure.lines.size() && static_cast<std::int64_t>(back) < distance; ++back) {
    const std::vector<std::string> used = names_in(failure.lines[back]);
    if (std::find_first_of(used.begin(), used.end(), assigned.begin(), assigned.end()) != used.end()) return true;
  }
  return false;
}

bool complains_of_a_shape(const std::string& message) {
  const std::vector<std::string> words = names_in(message);
  return std::any_of(words.begin(), words.end(), [](const std::string& word) {
    return word == "shape" || word == "shapes" || word == "size" || word == "elements" || word == "IndexError";
  });
}

std::optional<Place> guess_behind(const trace::Process& process, const Note& exception) {
  std::vector<TracebackFrame> traceback;
  for (const Note& note : process.notes) {
    if (note.kind == "traceback_frame") traceback.push_back(traceback_frame(note));
  }
  const int step = process.events[exception.event].step;
  std::optional<Place> shape;
  for (auto note = process.notes.rbegin(); note != process.notes.rend(); ++note) {
    if (note->kind != "guess" || process.events[note->event].step + 1 < step) continue;
    if (!shape && note->text == "shape") shape = place_of(process, note->frame);
    // The guess may have been read in a function that has returned since; outer frames of a traceback only call.
    for (trace::Id frame = note->frame; frame != kNone && !traceback.empty(); frame = process.frames[frame].caller) {
      const bool innermost = leads_to(process.frames[frame], traceback.back());
      const auto passed_on = [&](const TracebackFrame& outer) {
        return outer.line != process.frames[frame].line && leads_to(process.frames[frame], outer);
      };
      if (innermost || std::any_of(traceback.begin(), traceback.end(), passed_on))
        return place_of(process, note->frame);
    }
  }
  return complains_of_a_shape(exception.text) ? shape : std::nullopt;
}

}  // namespace

std::optional<Place> guess_behind_failure(const trace::Trace& trace) {
  for (const trace::Process& process : trace.processes) {
    for (const Note& note : process.notes) {
      if (note.kind != "exception") continue;
      if (auto place = guess_behind(process, note)) return place;
    }
  }
  return std::nullopt;
}

std::optional<std::string> unsupported_call(const trace::Trace& trace) {
  for (const trace::Process& process : trace.processes) {
    for (auto note = process.notes.rbegin(); note != process.notes.rend(); ++note) {
      if (note->kind != "unsupported") continue;
      const Place place = place_of(process, note->frame);
      return place.line ? fmt::format("{}, at {}:{}", note->text, place.file, place.line) : note->text;
    }
  }
  return std::nullopt;
}

}  // namespace oomless::analysis

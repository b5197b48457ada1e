#include "analysis/causes/script_options.h"

#include <algorithm>

#include "analysis/causes/variables.h"
#include "base/strings.h"

namespace oomless::analysis::causes {
namespace {

// "--Train-Batch_Size" is "trainbatchsize".
std::string letters_of(std::string_view name) {
  std::string letters;
  for (const char letter : name) {
    if (is_letter(letter) || is_digit(letter)) letters += static_cast<char>(letter | 0x20);
  }
  return letters;
}

}  // namespace

ScriptOptions::ScriptOptions(const trace::Trace& trace, const trace::Process& process) {
  for (const trace::Note& note : process.notes) {
    if (note.kind == "batch_size" && note.value > 0) loader_batches.push_back(note.value);
    if (note.kind != "option" && note.kind != "optimizer") continue;
    const std::vector<std::string_view> fields = fields_of(note);
    if (note.kind == "option" && fields.size() >= 2) {
      options_.push_back(fields);
      add_batch_option(fields[0], " ", fields[1]);
    } else if (note.kind == "optimizer" && optimizer.empty()) {
      optimizer = fields[0];
      optimizer_takes_fused = std::ranges::count(fields, "fused") > 0;
      optimizer_takes_foreach = std::ranges::count(fields, "foreach") > 0;
    }
  }
  // A longer name is likelier to be a variant of a feature than the feature itself.
  std::ranges::stable_sort(options_, {}, [](const auto& option) { return option[0].size(); });
  // Hydra, click and the like are known only by what was typed.
  for (std::size_t at = 0; at < trace.command.size(); ++at) {
    const std::string_view word = trace.command[at];
    if (const std::size_t equals = word.find('='); equals != std::string_view::npos) {
      add_batch_option(word.substr(0, equals), "=", word.substr(equals + 1));
    } else if (word.starts_with('-') && at + 1 < trace.command.size()) {
      add_batch_option(word, " ", trace.command[at + 1]);
    }
  }
}

void ScriptOptions::add_batch_option(std::string_view name, std::string_view joint, std::string_view value) {
  const std::string letters = letters_of(name);
  const int number = consume_number(value);
  const bool is_size =
      contains_any(letters, {"batchsize", "batchper"}) || letters.ends_with("batch") || letters == "bs";
  if (number <= 0 || !value.empty() || !is_size || contains(name, " ")) return;
  batch_options.push_back({std::string(name).append(joint), number, contains_any(letters, {"val", "test", "sample"})});
}

std::string ScriptOptions::flag_for(std::initializer_list<std::string_view> names,
                                    std::initializer_list<std::string_view> choices) const {
  for (const std::vector<std::string_view>& option : options_) {
    const std::string letters = letters_of(option[0]);
    const bool negates = letters.starts_with("no") || contains_any(letters, {"disable", "eval", "offload"});
    if (negates || !contains_any(letters, names)) continue;
    if (option.size() == 2 && option[1] == "False" && (choices.size() == 0 || contains_any(letters, choices)))
      return std::string(option[0]);
    for (const std::string_view wanted : choices) {
      const auto choice = std::find_if(option.begin() + 2, option.end(),
                                       [&](std::string_view one) { return contains(letters_of(one), wanted); });
      if (choice != option.end() && *choice != option[1]) return std::string(option[0]).append(" ").append(*choice);
    }
  }
  return "";
}

}  // namespace oomless::analysis::causes

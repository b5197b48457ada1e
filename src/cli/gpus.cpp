#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/card.h"
#include "base/error.h"
#include "cli/options.h"
#include "report/check_report.h"
#include "report/html.h"

namespace oomless::cli::gpus_command {
namespace {

std::string capability_of(const Card& card) { return fmt::format("{}.{}", card.capability / 10, card.capability % 10); }

std::string table() {
  constexpr const char* kRow = "{:<19}{:<39}{:>11}{:>11}{:>12}{:>9}\n";
  std::string text = fmt::format(kRow, "--gpu", "Card", "Capacity", "Context", "Capability", "PCIe");
  for (const Card& card : known_cards()) {
    text += fmt::format(kRow, card.id, card.name, format_bytes(card.capacity),
                        fmt::format("{}{} MiB", card.context_measured ? "" : "~", card.context / kMiB),
                        capability_of(card), fmt::format("{}.0 x{}", card.pcie_generation, card.pcie_lanes));
  }
  return text +
         "\nContext is what a process holds outside PyTorch's allocator; ~ marks an estimate. A card's capacity "
         "differs\n"
         "a little by driver, and the lowest seen on Linux is used: --memory sets yours.\n";
}

std::string as_json() {
  nlohmann::ordered_json json{{"format", 1}, {"gpus", nlohmann::ordered_json::array()}};
  for (const Card& card : known_cards()) {
    json["gpus"].push_back({{"id", card.id},
                            {"name", card.name},
                            {"capacity", card.capacity},
                            {"context", card.context},
                            {"context_measured", card.context_measured},
                            {"capability", capability_of(card)},
                            {"sm_count", card.sm_count},
                            {"pcie_generation", card.pcie_generation},
                            {"pcie_lanes", card.pcie_lanes}});
  }
  return report::json_text(json);
}

const Registration kRegistration(80, "gpus", "List the cards that oomless knows", [](CommandLine& line) -> Action {
  auto output = std::make_shared<OutputOptions>();
  output->declare(line);
  return [output] {
    output->validate();
    output->write(table(), as_json, [] { return report::text_html("Cards", table()); });
    return kYes;
  };
});

}  // namespace
}  // namespace oomless::cli::gpus_command

#include "report/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace oomless::report {

std::string columns(const Rows& rows, std::string_view alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (std::size_t at = 0; at < row.size(); ++at) widths.at(at) = std::max(widths.at(at), row[at].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t at = 0; at < row.size(); ++at) {
      line += fmt::format(fmt::runtime(alignment[at] == '<' ? "  {:<{}}" : "  {:>{}}"), printable(row[at]), widths[at]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

}  // namespace oomless::report

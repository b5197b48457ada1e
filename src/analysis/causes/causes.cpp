#include "analysis/causes/causes.h"

#include <algorithm>

#include "analysis/causes/rules.h"

namespace oomless::analysis {
namespace {

using namespace causes;

enum class Kind : std::uint8_t {
  fault,     // harms the run even if it fits
  waste,     // memory that the training does not need
  ordinary,  // what every training holds
  host
};

struct Rule {
  Finding (*find)(const Evidence&);
  Kind kind;
};

// Equal sizes keep this order.
constexpr Rule kRules[]{{single_huge_request, Kind::waste},
                        {kept_graph, Kind::fault},
                        {steady_growth, Kind::waste},
                        {missing_no_grad, Kind::fault},
                        {lost_gradients, Kind::fault},
                        {resume, Kind::waste},
                        {idle_module, Kind::waste},
                        {validation_or_save, Kind::waste},
                        {rare_large_batch, Kind::waste},
                        {stray_context, Kind::waste},
                        {other_process, Kind::waste},
                        {fragmentation, Kind::waste},
                        {workspace, Kind::waste},
                        {static_state, Kind::ordinary},
                        {optimizer_first_step, Kind::ordinary},
                        {optimizer_temporaries, Kind::ordinary},
                        {ddp_overhead, Kind::ordinary},
                        {activations, Kind::ordinary},
                        {host_ram, Kind::host}};

// Whether the run would fit but for this cause, and the cause is too large to be a mere last straw.
bool decides(const Cause& cause, const Evidence& evidence) {
  // An idle module or fragmentation may tip the scale, but a user cannot always be rid of them.
  const bool incidental = cause.id == "idle_module" || cause.id == "fragmentation" || cause.id == "workspace";
  return cause.id != "lost_gradients" && evidence.shortfall() > 0 && cause.bytes >= evidence.shortfall() &&
         cause.bytes >= evidence.device.capacity / (incidental ? 4 : 20);
}

}  // namespace

std::vector<Cause> find_causes(const trace::Trace& trace, const Result& result) {
  if (result.devices.empty()) return {};
  const Evidence evidence(trace, result);
  // A snapshot rarely names its card, so its reader is asked what holds the memory whether it fitted or not.
  const bool pressed = !evidence.device.fits || trace.imported;
  std::vector<std::pair<Cause, Kind>> found;
  Bytes deciding = 0;
  for (const Rule& rule : kRules) {
    if (!pressed && rule.kind != Kind::fault && rule.kind != Kind::host) continue;
    Finding cause = rule.find(evidence);
    if (!cause) continue;
    if (rule.kind <= Kind::waste && decides(*cause, evidence)) deciding = std::max(deciding, cause->bytes);
    found.emplace_back(std::move(*cause), rule.kind);
  }

  std::vector<Cause> causes;
  for (auto& [cause, kind] : found) {
    // Where a mistake decides the outcome, what the run would hold anyway must not stand before it.
    if (kind != Kind::ordinary || deciding == 0 || cause.bytes <= deciding) causes.push_back(std::move(cause));
  }
  std::ranges::stable_sort(causes, std::greater(), &Cause::bytes);
  return causes;
}

}  // namespace oomless::analysis

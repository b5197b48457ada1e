// Proposes plans and tries them until one is confirmed.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/events.h"
#include "plan/planner.h"

namespace oomless::plan {

// A virtual run with a plan.
struct Trial {
  const trace::Trace* trace = nullptr;  // both null if the script failed
  const analysis::Result* result = nullptr;
  std::string failure;
  std::vector<Event> events;
};

// A change that would train something else, so it is never applied.
struct Advice {
  std::string id, text;
  Bytes saves = 0, required = 0;  // 0 if that cannot be said
  bool fits = false;
};

struct Fitting {
  bool found = false;
  Proposal proposal;         // without `found`, the one that came nearest
  analysis::Result planned;  // of the run with that plan
  Bytes margin = 0;          // that the search aimed to leave
  int trials = 0;
  double search_seconds = 0;
  std::vector<std::string> remarks;
  std::string obstacle;  // without `found`
  std::vector<Advice> advice;
};

// Given a trial's first steps: whether the search would end with this plan, if the rest were like them. A trial may
// stop there if not. Should its plan be the best after all, it is tried once more, with no such question.
using WouldBeLast = std::function<bool(const analysis::Result&)>;
using TryPlan = std::function<Trial(const Plan&, const WouldBeLast&)>;

Fitting fit(const trace::Trace& trace, const analysis::Result& unplanned, const Means& means, const TryPlan& try_plan);

// Of a step under the plan, to one without it. Nothing unless both were simulated.
std::optional<double> simulated_slowdown(const analysis::Result& unplanned, const analysis::Result& planned);

// Fills in `obstacle` and `advice` from `planned`.
void explain_failure(const analysis::Result& unplanned, const Means& means, Fitting& fitting);

}  // namespace oomless::plan

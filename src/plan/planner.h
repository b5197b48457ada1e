// From a trace to a plan for a given capacity.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "analysis/result.h"
#include "plan/plan.h"

namespace oomless::plan {

// The figures are estimates.
struct Proposal {
  Plan plan;
  std::vector<Fix> by_module;  // the plan's fixes before their targets were joined
  bool reaches = false;        // if not, this is the smallest that the search found
  Bytes required = 0, peak_allocated = 0;
  double slowdown = 1;
  double recomputed_flops_ratio = 0;  // to the unplanned steps' operations
  Bytes host_bytes = 0;               // added on one node
};

// What a plan may use.
struct Means {
  bool exact_only = false;
  std::string disk;                   // a folder
  std::vector<std::string> left_out;  // fixes
};

// Pinned memory cannot be swapped, so a plan that fills the host is killed when another program grows a little.
constexpr Bytes host_margin_of(Bytes limit) { return limit / 20; }

class Planner {
 public:
  // The trace must outlive the planner.
  Planner(const trace::Trace& trace, const analysis::Result& result, const Means& means);
  ~Planner();
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  // The cheapest plan found whose `required` is at most `capacity`.
  Proposal propose(Bytes capacity);
  // Later plans add at most this much to one node's host memory.
  void limit_host(Bytes added);
  // Never again offers this fix for this module or its like in other blocks; without a module, for any.
  void rule_out(std::string_view id, std::string_view module = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace oomless::plan

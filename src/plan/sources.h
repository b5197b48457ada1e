// Where candidates come from. Each source offers only what the trace shows to be safe.
#pragma once

#include <vector>

#include "plan/survey.h"

namespace oomless::plan {

using Candidates = std::vector<Candidate>;

Candidates recompute_candidates(const Survey& survey);
Candidates offload_candidates(const Survey& survey);
Candidates idle_module_candidates(const Survey& survey);
Candidates optimizer_candidates(const Survey& survey);
Candidates bucket_candidates(const Survey& survey);
Candidates autocast_candidates(const Survey& survey);
Candidates load_candidates(const Survey& survey);

Candidates all_candidates(const Survey& survey, bool exact_only);

bool uses_ddp(const trace::Process& process);
// The calls of a module that build an autograd graph in a forward pass. Empty for a wrapper such as DDP.
std::vector<Id> training_calls(const Survey& survey, Id module);
// Whether the span saves enough to be worth a line in a plan.
bool saves_enough(const Survey& survey, Span span);

}  // namespace oomless::plan

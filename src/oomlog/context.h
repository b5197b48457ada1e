// What the traceback and the progress before an error say of its cause.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "analysis/result.h"
#include "oomlog/log.h"

namespace oomless::oomlog {

bool traceback_has(const Error& error, std::initializer_list<std::string_view> parts);
// So many batches passed that the model and a usual batch must fit.
bool came_late(const Error& error);
std::optional<analysis::Cause> from_context(const Error& error);

}  // namespace oomless::oomlog

#pragma once

#include <string>

#include "report/style.h"
#include "verify/verify.h"

namespace oomless::report {

std::string verify_text(const verify::Verification& verification, const Style& style);
std::string verify_json(const verify::Verification& verification);

}  // namespace oomless::report

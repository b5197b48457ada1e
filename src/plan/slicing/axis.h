// Where a sliced dimension lies in memory. Views need no rules of their own: any tensor's strides say whether, and
// where, it has that dimension.
#pragma once

#include <optional>

#include "trace/trace.h"

namespace oomless::plan::slicing {

// The byte at offset x of a block belongs to position ((x - origin) % wrap) / period.
struct Stripes {
  Bytes origin = 0, period = 0, wrap = 0;

  bool operator==(const Stripes&) const = default;
};

// A tensor's dimension whose extent is outer x length x inner, as after a reshape that merged it with others.
struct Axis {
  int dim = 0;
  std::int64_t outer = 1, inner = 1;
};

// Nothing if the tensor takes only some positions, or spreads them over several dimensions.
std::optional<Axis> axis_of(const trace::Layout& layout, Bytes offset, const Stripes& stripes, std::int64_t length);
// Nothing if no stripes give this tensor that axis.
std::optional<Stripes> stripes_of(const trace::Layout& layout, Bytes offset, const Axis& axis, std::int64_t length);

}  // namespace oomless::plan::slicing

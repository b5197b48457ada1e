#include "plan/slicing/axis.h"

#include <numeric>

namespace oomless::plan::slicing {

std::optional<Axis> axis_of(const trace::Layout& layout, Bytes offset, const Stripes& stripes, std::int64_t length) {
  std::optional<Axis> axis;
  // One past the last byte that the tensor takes of position 0.
  Bytes reach = ((offset - stripes.origin) % stripes.wrap + stripes.wrap) % stripes.wrap + layout.item_size;
  for (std::size_t dim = 0; dim < layout.shape.size(); ++dim) {
    const Bytes stride = layout.strides[dim] * layout.item_size;
    const std::int64_t extent = layout.shape[dim];
    if (extent <= 1 || stride % stripes.wrap == 0) continue;
    if ((extent - 1) * stride < stripes.period) {
      reach += (extent - 1) * stride;
      continue;
    }
    if (axis || stripes.period % stride != 0) return std::nullopt;
    const std::int64_t inner = stripes.period / stride, outer = extent / (inner * length);
    if (extent % (inner * length) != 0 || (outer > 1 && stripes.wrap != stripes.period * length)) return std::nullopt;
    axis = Axis{static_cast<int>(dim), outer, inner};
    reach += (inner - 1) * stride;
  }
  return reach <= stripes.period ? axis : std::nullopt;
}

std::optional<Stripes> stripes_of(const trace::Layout& layout, Bytes offset, const Axis& axis, std::int64_t length) {
  const Bytes period = layout.strides[axis.dim] * layout.item_size * axis.inner;
  if (period <= 0) return std::nullopt;
  Bytes wrap = 0;
  for (std::size_t dim = 0; dim < layout.shape.size(); ++dim) {
    const Bytes stride = layout.strides[dim] * layout.item_size;
    if (static_cast<int>(dim) != axis.dim && layout.shape[dim] > 1 && stride > period) wrap = std::gcd(wrap, stride);
  }
  if (wrap % (period * length) == 0) wrap = period * length;
  if (wrap < period * length) return std::nullopt;
  // Two views of one block, such as the halves of its last dimension, should get the same stripes.
  for (const Bytes origin : {offset - offset % period, offset}) {
    const Stripes stripes{origin % wrap, period, wrap};
    const std::optional<Axis> found = axis_of(layout, offset, stripes, length);
    if (found && found->dim == axis.dim && found->inner == axis.inner) return stripes;
  }
  return std::nullopt;
}

}  // namespace oomless::plan::slicing

// Finds a head's matrix in a tensor, and loads it.
#include "reference/linear/scan/head_layout.hpp"

#include "fixtures/errors.hpp"
#include "reference/linear/scan/correlation.hpp"

namespace attncheck::linear {
namespace {

// The dimension along which an operator's recurrences are independent; empty where it has just one.
std::string head_dimension(const Signature& signature) {
  const auto& o = find_named(signature.operands, "tensor", "o").dimensions;
  return o.size() == 4 || signature.dimensions.back().name == "n" ? o[2] : "";
}

}  // namespace

int64_t heads_of(const Case& c) {
  const std::string name = head_dimension(*c.signature);
  return name.empty() ? 1 : c.integer(name);
}

HeadLayout head_layout(const Case& c, const Operand& operand, const Numerics& numerics) {
  HeadLayout layout{.operand = &operand, .shape = c.shape(operand)};
  const std::string axes = c.axes(operand);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Index next{};
    next[axis] = 1;
    const int64_t stride = flatten(layout.shape, next);
    if (axes[axis] == 'b') {
      layout.batch_stride = stride;
    } else if (axes[axis] == 'h' || operand.dimensions[axis] == head_dimension(*c.signature)) {
      layout.head_stride = stride;
      layout.group = heads_of(c) / layout.shape[axis];
    } else if (axes[axis] == 't' || layout.column_stride != 0) {
      layout.rows = layout.shape[axis];
      layout.row_stride = stride;
      layout.by_token = axes[axis] == 't';
    } else {
      layout.columns = layout.shape[axis];
      layout.column_stride = stride;
    }
  }
  const Format& own = info(c.dtype(operand)).format;
  layout.cast = layout.by_token && numerics.cast_operands &&
                (own.digits > numerics.work.digits || own.max > numerics.work.max);
  layout.shared =
      layout.group > 1 || layout.batch_stride == 0 || (layout.head_stride == 0 && heads_of(c) > 1);
  return layout;
}

Estimate load(const HeadLayout& layout, const Array& array, int64_t start, int64_t tokens) {
  Estimate e = unset(layout.by_token ? tokens : layout.rows, layout.columns);
  for_blocks(e.value.rows(), layout.columns, [&](Range block) {
    for (int64_t row = block.begin; row < block.end; ++row) {
      const double* from = &array.values[start + row * layout.row_stride];
      for (int64_t i = 0; i < layout.columns; ++i) e.value(row, i) = from[i * layout.column_stride];
    }
    flat(e.variance, block) = flat(e.value, block).square().min(kFlushVariance);
  });
  e.correlated_channels =
      layout.by_token ? mean_of(overlap(e.value, e.value)) : double(layout.columns);
  return e;
}

}  // namespace attncheck::linear

// Finds a slice in a tensor, loads it, and counts its ties.
#include "reference/linear/scan/head_layout.hpp"

#include <algorithm>
#include <bit>
#include <mutex>
#include <string_view>

#include "reference/linear/scan/fast_operators.hpp"
#include "reference/linear/scan/pack.hpp"

namespace attncheck::linear {

int64_t heads_of(const Case& c) {
  const std::string name = head_dimension(*c.signature);
  return name.empty() ? 1 : c.integer(name);
}

Window window_of(const Case& c, const Operand& operand, const Numerics& numerics) {
  Window w{.operand = &operand, .shape = c.shape(operand)};
  const std::string axes = c.axes(operand);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Index next{};
    next[axis] = 1;
    const int64_t stride = flatten(w.shape, next);
    if (axes[axis] == 'b') {
      w.batch_stride = stride;
    } else if (axes[axis] == 'h' || operand.dimensions[axis] == head_dimension(*c.signature)) {
      w.head_stride = stride;
      w.group = heads_of(c) / w.shape[axis];
    } else if (axes[axis] == 't' || w.column_stride != 0) {
      w.rows = w.shape[axis];
      w.row_stride = stride;
      w.by_token = axes[axis] == 't';
    } else {
      w.columns = w.shape[axis];
      w.column_stride = stride;
    }
  }
  const Format& own = info(c.dtype(operand)).format;
  w.cast = w.by_token && numerics.cast_operands &&
           (own.digits > numerics.work.digits || own.max > numerics.work.max);
  w.shared = w.group > 1 || w.batch_stride == 0 || (w.head_stride == 0 && heads_of(c) > 1);
  return w;
}

Estimate load(const Window& w, const Array& array, int64_t start, int64_t tokens) {
  Estimate e = unset(w.by_token ? tokens : w.rows, w.columns);
  for_blocks(e.value.rows(), w.columns, [&](Range block) {
    for (int64_t row = block.begin; row < block.end; ++row) {
      const double* from = &array.values[start + row * w.row_stride];
      double* to = row_of(e.value, row);
      for (int64_t i = 0; i < w.columns; ++i) to[i] = from[i * w.column_stride];
    }
    flat(e.variance, block) = flat(e.value, block).square().min(kFlushVariance);
  });
  e.aligned = w.by_token ? mean_of(overlap(e.value, e.value)) : double(w.columns);
  return e;
}

std::vector<int64_t> kinds_of(const std::vector<const Matrix*>& matrices, int64_t tokens) {
  std::vector<uint64_t> hashes(tokens);
  for (const Matrix* x : matrices) {
    for_rows(tokens, x->cols(), [&](int64_t t) {
      const std::string_view bytes(reinterpret_cast<const char*>(row_of(*x, t)),
                                   x->cols() * sizeof(double));
      hashes[t] = hashes[t] * 31 + std::hash<std::string_view>()(bytes);
    });
  }
  // An open table of the first token with each hash.
  std::vector<int64_t> firsts(std::bit_ceil(uint64_t(4 * tokens)), -1);
  const uint64_t mask = firsts.size() - 1;
  std::vector<int64_t> kinds(tokens);
  for (int64_t t = 0, count = 0; t < tokens; ++t) {
    uint64_t slot = hashes[t] & mask;
    while (firsts[slot] >= 0 && hashes[firsts[slot]] != hashes[t]) slot = (slot + 1) & mask;
    if (firsts[slot] < 0) firsts[slot] = t;
    kinds[t] = firsts[slot] == t ? count++ : kinds[firsts[slot]];
  }
  return kinds;
}

double crowding(const Matrix& x) {
  constexpr size_t kBins = 128;
  std::array<int64_t, kBins> counts{};
  std::mutex counting;
  for_blocks(x.rows(), x.cols(), [&](Range block) {
    std::array<int32_t, kBins> own{};
    for (const double value : flat(x, block)) {
      const auto bits = std::bit_cast<uint64_t>(value);
      own[(bits >> 45) % kBins] += int(bits << 1 != 0);
    }
    const std::lock_guard lock(counting);
    for (size_t bin = 0; bin < kBins; ++bin) counts[bin] += own[bin];
  });
  int64_t total = 0;
  double pairs = 0;
#pragma omp simd reduction(+ : total, pairs)
  for (size_t bin = 0; bin < kBins; ++bin) {
    total += counts[bin];
    pairs += square(double(counts[bin]));
  }
  return total > 0 ? pairs / square(double(total)) : 0;
}

}  // namespace attncheck::linear

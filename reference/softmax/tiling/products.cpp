// One product tiled for the registers, and the ways in which its operands are laid out for it.
//
// With Eigen's product in its place, the whole reference takes a fifth to a third longer. And the
// order in which Eigen adds an element's terms depends on where the element lies, but a score must
// have the same bits along a query and along a key: the last bit of a huge score decides its
// weight.
#include "reference/softmax/tiling/products.hpp"

#include <array>
#include <numeric>

#include "reference/softmax/bounds/long_sums.hpp"

namespace attncheck::softmax {
namespace {

// The sums that are held in registers: 24 of 32, or 12 of 16.
constexpr int kRows = 6;
constexpr int kPacks = kPackBytes == 64 ? 4 : 2;
// As many rows of an input as stay in the cache while all the lines use them.
constexpr int64_t kBlockRows = 256;

// a[lines, column …] · b[terms, packs]
template <class P>
struct Operands {
  const GridOf<P>& a;
  Range lines;
  int64_t column;
  const GridOf<P>& b;
  Range terms;
  Range packs;
};

// Memory that is wanted next. It is fetched into the second-level cache while the arithmetic runs.
struct Ahead {
  const char* at;
  int64_t bytes;
};

template <class P>
Ahead rows_from(const GridOf<P>& b, int64_t first, int64_t count) {
  const int64_t end = std::min(first + count, b.rows());
  return {.at = reinterpret_cast<const char*>(b[first]), .bytes = (b[end] - b[first]) * kPackBytes};
}

// The sums that start at line i and pack j. With each term it fetches `pace` more bytes.
template <int Rows, int Packs, class P, class Finish>
[[gnu::noinline]] void multiply_in_registers(const Operands<P>& x, int64_t i, int64_t j,
                                             const char*& ahead, int64_t pace, Finish finish) {
  std::array<const Element<P>*, Rows> a;
  for (int r = 0; r < Rows; ++r) a[r] = x.a.row(i + r).data() + x.column;
  P sums[Rows][Packs];
#pragma GCC unroll 24
  for (int n = 0; n < Rows * Packs; ++n) sums[n / Packs][n % Packs] = P{};
  const char* next = ahead;
  int64_t k = 0;
  do {
    __builtin_prefetch(next, 0, 2);
    next += pace;
    const P* b = x.b[x.terms.begin + k] + j;
#pragma GCC unroll 24
    for (int n = 0; n < Rows * Packs; ++n)
      sums[n / Packs][n % Packs] += a[n / Packs][k] * b[n % Packs];
  } while (++k < x.terms.size());
  ahead = next;
#pragma GCC unroll 24
  for (int n = 0; n < Rows * Packs; ++n) {
    finish(i + n / Packs, j + n % Packs, sums[n / Packs][n % Packs]);
  }
}

// Calls finish(i, j, sum) for pack j of line i. No range is empty.
template <class P, class Finish>
void multiply(const Operands<P>& x, Ahead wanted, Finish finish) {
  const int64_t steps = (x.lines.size() + kRows - 1) / kRows *
                        ((x.packs.size() + kPacks - 1) / kPacks) * x.terms.size();
  const int64_t pace = std::min((wanted.bytes + steps - 1) / steps, kCacheLine);
  const auto across = [&]<int Rows>(int64_t i) {
    int64_t j = x.packs.begin;
    for (; j + kPacks <= x.packs.end; j += kPacks)
      multiply_in_registers<Rows, kPacks>(x, i, j, wanted.at, pace, finish);
    for (; j + 2 <= x.packs.end; j += 2)
      multiply_in_registers<Rows, 2>(x, i, j, wanted.at, pace, finish);
    if (j < x.packs.end) multiply_in_registers<Rows, 1>(x, i, j, wanted.at, pace, finish);
  };
  int64_t i = x.lines.begin;
  for (; i + kRows <= x.lines.end; i += kRows) across.template operator()<kRows>(i);
  for (; i + 4 <= x.lines.end; i += 4) across.template operator()<4>(i);
  for (; i < x.lines.end; ++i) across.template operator()<1>(i);
}

// Calls visit(rows, column of the first, whether they end a range) for up to `most` rows at a time.
template <class Visit>
void each_block(const Columns& columns, int64_t most, Visit visit) {
  int64_t column = 0;
  for (const Range& range : columns.ranges) {
    for (int64_t begin = range.begin; begin < range.end; begin += most) {
      const Range rows{begin, std::min(begin + most, range.end)};
      visit(rows, column, rows.end == range.end);
      column += rows.size();
    }
  }
}

template <class P>
struct AddTo {
  GridOf<P>& sums;

  void operator()(int64_t i, int64_t j, P part) const { sums[i][j] += part; }
};

// Writes pack `j` of the columns, as pack `to` of a panel that has a row for each channel.
[[gnu::flatten]] void transpose_columns(const Grid& b, const Columns& columns, int64_t j,
                                        Range packs, const Pack* zeros, Grid& panel, int64_t to) {
  std::array<const Pack*, kLanes> rows{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t column = j * kLanes + lane;
    rows[lane] = column < columns.size() ? b[columns.rows[column]] : zeros;
  }
  for (int64_t c = packs.begin; c < packs.end; ++c) {
    Eigen::Matrix<double, kLanes, kLanes> square;
    auto* square_packs = reinterpret_cast<Pack*>(square.data());
    for (int lane = 0; lane < kLanes; ++lane) square_packs[lane] = rows[lane][c];
    square.transposeInPlace();
    for (int lane = 0; lane < kLanes; ++lane) panel[c * kLanes + lane][to] = square_packs[lane];
  }
}

Range packs_of(Range channels) { return {channels.begin / kLanes, packs_for(channels.end)}; }

}  // namespace

Columns::Columns(std::vector<Range> parts) : ranges(std::move(parts)) {
  for (const Range& range : ranges) {
    rows.resize(rows.size() + range.size());
    std::iota(rows.end() - range.size(), rows.end(), range.begin);
  }
}

Grid times_transposed(const Grid& a, Range lines, const Grid& b, const Columns& columns,
                      Range channels, double scale, Form form) {
  Grid product(lines.size(), columns.size());
  Grid panel(b.packs() * kLanes, int64_t{kPacks} * kLanes);
  const Grid zeros = Grid::zeros(1, b.columns());
  for (int64_t first = 0; first < product.packs(); first += kPacks) {
    const int64_t packs = std::min<int64_t>(kPacks, product.packs() - first);
    for (int64_t j = 0; j < packs; ++j) {
      transpose_columns(b, columns, first + j, packs_of(channels), zeros[0], panel, j);
    }
    for (int64_t c = channels.begin; c < channels.end && form.kind != Form::value; ++c) {
      std::transform(panel[c], panel[c] + packs, panel[c], form);
    }
    const int64_t next = std::min((first + kPacks) * kLanes, columns.size() - 1);
    multiply<Pack>({a, lines, channels.begin, panel, channels, {0, packs}},
                   rows_from(b, columns.rows[next], panel.columns()),
                   [=, &product](int64_t i, int64_t j, Pack sum) {
                     product[i - lines.begin][first + j] = scale * sum;
                   });
  }
  return product;
}

Grid times(const Grid& x, const Grid& b, const Columns& columns, Range channels, Form form) {
  Grid sums = Grid::zeros(x.rows(), b.columns());
  Grid formed(std::min(kBlockRows, columns.size()), b.columns());
  const Range packs = packs_of(channels);
  each_block(columns, kBlockRows, [&](Range rows, int64_t column, bool) {
    for (int64_t k = 0; k < rows.size(); ++k) {
      const Pack* row = b[rows.begin + k];
      std::transform(row + packs.begin, row + packs.end, formed[k] + packs.begin, form);
    }
    multiply<Pack>({x, {0, x.rows()}, column, formed, {0, rows.size()}, packs},
                   rows_from(b, rows.end, kBlockRows), AddTo<Pack>{sums});
  });
  return sums;
}

FloatGrid times(const FloatGrid& x, const FloatGrid& b, const Columns& columns) {
  FloatGrid sums = FloatGrid::zeros(x.rows(), b.columns());
  each_block(columns, kBlockRows, [&](Range rows, int64_t column, bool) {
    multiply<FloatPack>({x, {0, x.rows()}, column, b, rows, {0, b.packs()}},
                        rows_from(b, rows.end, kBlockRows), AddTo<FloatPack>{sums});
  });
  return sums;
}

int64_t roundings_in_product(const Columns& columns) {
  int64_t roundings = std::min(columns.size(), kBlockRows);
  each_block(columns, kBlockRows, [&](Range, int64_t, bool) { ++roundings; });
  return roundings;
}

Trace::Trace(const Grid& x, const Grid& b, const Columns& columns, bool follows)
    : total(Grid::zeros(x.rows(), b.columns())) {
  Grid before;  // the range that is being summed
  if (follows) {
    for (Grid* grid : {&highest, &lowest, &chunk_energy})
      *grid = Grid::zeros(x.rows(), b.columns());
  }
  if (follows && columns.ranges.size() > 1) before = range_energy = total;
  each_block(columns, kChunk, [&](Range rows, int64_t column, bool ends_range) {
    const Operands<Pack> chunk{x, {0, x.rows()}, column, b, rows, {0, b.packs()}};
    const Ahead next = rows_from(b, rows.end, kChunk);
    if (!follows) return multiply(chunk, next, AddTo<Pack>{total});
    multiply(chunk, next,
             [sum = total[0], high = highest[0], low = lowest[0], energy = chunk_energy[0],
              stride = total[1] - total[0]](int64_t i, int64_t j, Pack part) {
               const int64_t at = i * stride + j;
               const Pack running = sum[at] += part;
               high[at] = max(high[at], running);
               low[at] = min(low[at], running);
               energy[at] += square(part);
             });
    if (!ends_range) return;
    each_pack(before, [&](int64_t i, int64_t j) {
      range_energy[i][j] += square(total[i][j] - before[i][j]);
      before[i][j] = total[i][j];
    });
  });
}

}  // namespace attncheck::softmax

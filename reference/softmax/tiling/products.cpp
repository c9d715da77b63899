// One product tiled for the registers, and the ways in which its operands are laid out for it.
#include "reference/softmax/tiling/products.hpp"

#include <array>
#include <utility>

namespace attncheck::simd {
namespace {

// The sums that are held in registers: 24 of 32, or 12 of 16.
constexpr int kRows = 6;
constexpr int kPacks = kPackBytes == 64 ? 4 : 2;

template <class P>
struct Operands {
  const Element<P>* a;
  int64_t a_stride;
  const P* b;
  int64_t b_stride;
  int64_t rows;
  int64_t packs;
  int64_t depth;
  int64_t chunk = depth;  // the terms after which a sum is handed over and starts anew
  bool cold_a = false;    // it has left the cache since it was written
};

// Memory that is wanted next. It is fetched bit by bit while the arithmetic runs.
struct Ahead {
  const char* at;
  int64_t bytes;
};

template <class P>
Ahead rows_from(const GridOf<P>& b, int64_t first, int64_t count) {
  return {.at = reinterpret_cast<const char*>(b[first]),
          .bytes = std::min(count, b.rows() - first) * b.stride() * kPackBytes};
}

// The chunk of terms from `first` on, for the block of sums that starts at row i and pack j.
template <int Rows, int Packs, class P, class Finish>
[[gnu::noinline]] void multiply_in_registers(const Operands<P>& x, int64_t i, int64_t j,
                                             int64_t first, const char*& ahead, int64_t pace,
                                             Finish finish) {
  constexpr int64_t kPerLine = kCacheLine / sizeof(Element<P>);
  const int64_t a_stride = x.a_stride;
  const int64_t b_stride = x.b_stride;
  const int64_t end = std::min(first + x.chunk, x.depth);
  const Element<P>* a = x.a + i * a_stride;
  const P* b = x.b + first * b_stride + j;
  if (x.cold_a && i + 2 * Rows <= x.rows) {  // each group of packs fetches its share
    const int64_t groups = (x.packs + kPacks - 1) / kPacks;
    for (int64_t k = first + j / kPacks * kPerLine; k < end; k += groups * kPerLine) {
      for (int r = Rows; r < 2 * Rows; ++r) fetch(a + r * a_stride + k);
    }
  }
  P sums[Rows][Packs];
#pragma GCC unroll 24
  for (int n = 0; n < Rows * Packs; ++n) sums[n / Packs][n % Packs] = P{};
  const char* next = ahead;
  int64_t k = first;
  do {
    fetch(next);
    next += pace;
#pragma GCC unroll 24
    for (int n = 0; n < Rows * Packs; ++n) {
      sums[n / Packs][n % Packs] += a[n / Packs * a_stride + k] * b[n % Packs];
    }
    b += b_stride;
  } while (++k < end);
  ahead = next;
#pragma GCC unroll 24
  for (int n = 0; n < Rows * Packs; ++n) {
    finish(i + n / Packs, j + n % Packs, sums[n / Packs][n % Packs]);
  }
}

// Calls finish(i, j, sum) for pack j of row i of a · b, once for each chunk of terms.
template <class P, class Finish>
void multiply(const Operands<P>& x, Ahead wanted, Finish finish) {
  const int64_t steps = (x.rows + kRows - 1) / kRows * ((x.packs + kPacks - 1) / kPacks) * x.depth;
  if (steps == 0) return;
  const int64_t pace = std::min((wanted.bytes + steps - 1) / steps, kCacheLine);
  const char* ahead = wanted.at;
  const auto block = [&]<int Rows, int Packs>(int64_t i, int64_t j) {
    for (int64_t first = 0; first < x.depth; first += x.chunk) {
      multiply_in_registers<Rows, Packs>(x, i, j, first, ahead, pace, finish);
    }
  };
  const auto across = [&]<int Rows>(int64_t i) {
    int64_t j = 0;
    for (; j + kPacks <= x.packs; j += kPacks) block.template operator()<Rows, kPacks>(i, j);
    for (; j + 2 <= x.packs; j += 2) block.template operator()<Rows, 2>(i, j);
    if (j < x.packs) block.template operator()<Rows, 1>(i, j);
  };
  int64_t i = 0;
  for (; i + kRows <= x.rows; i += kRows) across.template operator()<kRows>(i);
  for (; i + 4 <= x.rows; i += 4) across.template operator()<4>(i);
  for (; i < x.rows; ++i) across.template operator()<1>(i);
}

// Of x · b over a block, whose rows b holds from `first` on.
template <class P>
Operands<P> operands(const GridOf<P>& x, int64_t lines, const Block& block, const GridOf<P>& b,
                     int64_t first, Range packs) {
  return {.a = x.row(0) + block.column,
          .a_stride = x.stride() * kLanesOf<P>,
          .b = b[first] + packs.begin,
          .b_stride = b.stride(),
          .rows = lines,
          .packs = packs.size(),
          .depth = block.rows.size(),
          .cold_a = true};
}

template <class P>
struct AddTo {
  P* sums;
  int64_t stride;

  void operator()(int64_t i, int64_t j, P part) const { sums[i * stride + j] += part; }
};

// Swaps the two blocks of `Size` lanes that lie off the diagonal of each pair. In a shuffle, the
// lanes from kLanes on are those of b.
template <int Size, int... Lane>
void exchange(Pack& a, Pack& b, std::integer_sequence<int, Lane...> /*lanes*/) {
  const Pack low =
      __builtin_shufflevector(a, b, ((Lane & Size) != 0 ? kLanes + Lane - Size : Lane)...);
  b = __builtin_shufflevector(a, b, ((Lane & Size) != 0 ? kLanes + Lane : Lane + Size)...);
  a = low;
}

template <int Size = 1>
[[gnu::always_inline]] inline void transpose(std::array<Pack, kLanes>& x) {
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) {
    if ((i & Size) == 0)
      exchange<Size>(x[i], x[i | Size], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (2 * Size < kLanes) transpose<2 * Size>(x);
}

// Writes pack `j` of the columns, as pack `to` of a panel that has a row for each channel.
void transpose_columns(const Grid& b, const Columns& columns, int64_t j, Range packs,
                       const Pack* zeros, Grid& panel, int64_t to) {
  std::array<const Pack*, kLanes> rows{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t column = j * kLanes + lane;
    rows[lane] = column < columns.size() ? b[columns.rows[column]] : zeros;
  }
  const int64_t stride = panel.stride();
  Pack* out = panel[packs.begin * kLanes] + to;
  for (int64_t c = packs.begin; c < packs.end; ++c) {
    std::array<Pack, kLanes> square;
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane) square[lane] = rows[lane][c];
    transpose(square);
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane, out += stride) *out = square[lane];
  }
}

}  // namespace

Columns::Columns(std::vector<Range> parts) : ranges(std::move(parts)) {
  for (const Range& range : ranges) {
    rows.resize(rows.size() + range.size());
    std::generate(rows.end() - range.size(), rows.end(),
                  [row = range.begin]() mutable { return row++; });
  }
}

Grid times_transposed(const Grid& a, Range lines, const Grid& b, const Columns& columns,
                      Range channels, double scale, Form form) {
  constexpr int64_t kWidth = int64_t{kPacks} * kLanes;
  Grid product(lines.size(), columns.size());
  Grid panel(b.packs() * kLanes, kWidth);
  const Grid zeros = Grid::zeros(1, b.columns());
  for (int64_t first = 0; first < product.packs(); first += kPacks) {
    const int64_t packs = std::min<int64_t>(kPacks, product.packs() - first);
    for (int64_t j = 0; j < packs; ++j) {
      transpose_columns(b, columns, first + j, {channels.begin / kLanes, packs_for(channels.end)},
                        zeros[0], panel, j);
    }
    for (int64_t c = channels.begin; c < channels.end && !form.is_plain(); ++c) {
      std::transform(panel[c], panel[c] + packs, panel[c], form);
    }
    const int64_t next = std::min(first * kLanes + kWidth, columns.size() - 1);
    multiply(Operands<Pack>{.a = a.row(lines.begin) + channels.begin,
                            .a_stride = a.stride() * kLanes,
                            .b = panel[channels.begin],
                            .b_stride = panel.stride(),
                            .rows = lines.size(),
                            .packs = packs,
                            .depth = channels.size()},
             rows_from(b, columns.rows[next], kWidth),
             [out = product[0] + first, stride = product.stride(), scale](int64_t i, int64_t j,
                                                                          Pack sum) {
               out[i * stride + j] = scale * sum;
               fetch(out + i * stride + j + kPacks);
             });
  }
  return product;
}

std::vector<Block> blocks_of(const Columns& columns) {
  std::vector<Block> blocks;
  int64_t column = 0;
  for (const Range& range : columns.ranges) {
    for (int64_t begin = range.begin; begin < range.end; begin += kBlockRows) {
      const int64_t end = std::min(begin + kBlockRows, range.end);
      blocks.push_back({.rows = {begin, end}, .column = column, .ends_range = end == range.end});
      column += end - begin;
    }
  }
  return blocks;
}

void add_product(Grid& sum, const Grid& x, int64_t lines, const Grid& b, const Block& block,
                 Range channels, Form form) {
  if (lines == 0) return;
  const Range packs{channels.begin / kLanes, packs_for(channels.end)};
  Grid formed(block.rows.size(), b.columns());
  for (int64_t k = 0; k < block.rows.size(); ++k) {
    const Pack* row = b[block.rows.begin + k];
    std::transform(row + packs.begin, row + packs.end, formed[k] + packs.begin, form);
  }
  multiply(operands(x, lines, block, formed, 0, packs), rows_from(b, block.rows.end, kBlockRows),
           AddTo<Pack>{sum[0] + packs.begin, sum.stride()});
}

void add_product(FloatGrid& sum, const FloatGrid& x, int64_t lines, const FloatGrid& b,
                 const Block& block) {
  if (lines == 0) return;
  multiply(operands(x, lines, block, b, block.rows.begin, {0, b.packs()}),
           rows_from(b, block.rows.end, kBlockRows), AddTo<FloatPack>{sum[0], sum.stride()});
}

Grid times(const Grid& x, const Grid& b, const Columns& columns, Range channels, Form form) {
  Grid sum = Grid::zeros(x.rows(), b.columns());
  for (const Block& block : blocks_of(columns)) {
    add_product(sum, x, x.rows(), b, block, channels, form);
  }
  return sum;
}

Trace::Trace(int64_t lines, int64_t width, bool follows) : total(Grid::zeros(lines, width)) {
  if (!follows) return;
  for (Grid* grid : {&highest, &lowest, &chunk_energy}) *grid = Grid::zeros(lines, width);
}

void Trace::add(const Grid& x, const Grid& b, const Block& block) {
  static_assert(kBlockRows % kChunk == 0);
  Operands<Pack> chunks = operands(x, total.rows(), block, b, block.rows.begin, {0, b.packs()});
  chunks.chunk = kChunk;
  const auto next = rows_from(b, block.rows.end, kBlockRows);
  if (!highest) {
    multiply(chunks, next, AddTo<Pack>{total[0], total.stride()});
    return;
  }
  multiply(chunks, next,
           [sum = total[0], high = highest[0], low = lowest[0], energy = chunk_energy[0],
            stride = total.stride()](int64_t i, int64_t j, Pack chunk) {
             const int64_t at = i * stride + j;
             const Pack running = sum[at] += chunk;
             high[at] = max(high[at], running);
             low[at] = min(low[at], running);
             energy[at] += square(chunk);
           });
}

}  // namespace attncheck::simd

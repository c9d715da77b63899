// Operands as sums of 16-bit terms, and their products on the tensor cores. A 16-bit operand is one
// term. An fp32 operand is three bf16 terms, of which each holds what those before it left over.
#pragma once

#include "kernels/device/rowwise.hpp"
#include "kernels/device/tiles.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::cosine {

inline constexpr int kMaxTerms = 3;
inline constexpr int kMaxHeadDim = 128;

template <class T, int Terms>
struct Precision {
  using Term = T;
  static constexpr int kTerms = Terms;
  // Three terms take three times the shared memory, so their tiles are smaller.
  static constexpr int kWarps = Terms == 1 ? 4 : 2;
  static constexpr int kStreamed = Terms == 1 ? 32 : 16;  // rows that pass a block at a time
  static constexpr int kOwned = kWarps * kPiece;          // rows that stay with it
  static constexpr int kThreads = kWarps * kWarpSize;
};

using Fp16 = Precision<Half, 1>;
using Bf16 = Precision<Bfloat16, 1>;
using Fp32 = Precision<Bfloat16, kMaxTerms>;

// A tensor in the workspace: one packed view for each term.
struct Split {
  View term[kMaxTerms];

  template <class P>
  ATTNCHECK_DEVICE void store(Row row, int column, float x) const {
    using T = typename P::Term;
#pragma unroll
    for (int t = 0; t < P::kTerms; ++t) {
      // The largest numbers of fp32 would round to infinity in bf16.
      const float limit = t + 1 < P::kTerms ? 0x1.fep127F : kInfinity;
      const T part = round_to<T>(larger(smaller(x, limit), -limit));
      *term[t].address<T>(row, column) = part;
      if (column + 1 == term[t].columns()) clear_padding<T>(term[t], row);
      x -= to_float(part);
    }
  }

  template <class P>
  ATTNCHECK_DEVICE float load(Row row, int column) const {
    float x = 0;
#pragma unroll
    for (int t = P::kTerms - 1; t >= 0; --t) {
      x += to_float(*term[t].address<typename P::Term>(row, column));
    }
    return x;
  }
};

template <class P>
Split take_split(Arena& arena, const View& like) {
  Split split;
  for (int t = 0; t < P::kTerms; ++t) split.term[t] = arena.take_like<typename P::Term>(like);
  return split;
}

template <class P, int Rows>
struct SplitTile {
  SharedTile<typename P::Term, Rows, kMaxHeadDim> term[P::kTerms];

  // Starts to copy the rows from `first` on, as far as they lie below `end`.
  ATTNCHECK_DEVICE void fetch(const Split& from, Row first, int64_t end) {
    const int rows = count_below(end, first.token, Rows);
#pragma unroll
    for (int t = 0; t < P::kTerms; ++t) load_async<P::kThreads>(term[t], from.term[t], first, rows);
  }
};

// Adds the product of two pieces to the columns from 16 `piece` on. Of the nine products of terms,
// the three smallest come to at most 2^-24 of the whole and are left out. The others are summed
// apart, the small ones first, so that the tensor cores truncate at full size only once.
template <class P, int Columns>
ATTNCHECK_DEVICE void multiply_terms(Accumulator<Columns>& c, int piece,
                                     const Fragment (&a)[P::kTerms],
                                     const Fragment (&b)[P::kTerms]) {
  using T = typename P::Term;
  if constexpr (P::kTerms == 1) {
    multiply_pieces<T>(c, piece, a[0], b[0]);
  } else {
    Accumulator<kPiece> sum;
#pragma unroll
    for (int order = P::kTerms - 1; order >= 0; --order) {
#pragma unroll
      for (int t = 0; t <= order; ++t) multiply_pieces<T>(sum, 0, a[t], b[order - t]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) c.x[2 * piece + i / 4][i % 4] += sum.x[i / 4][i % 4];
  }
}

// The warp's rows of `owned`, times the transpose of `streamed`, whose extent is `used`.
template <class P>
ATTNCHECK_DEVICE Accumulator<P::kStreamed> dot_products(SplitTile<P, P::kOwned>& owned,
                                                        SplitTile<P, P::kStreamed>& streamed,
                                                        Extent used) {
  const int lane = lane_index();
  const int row = warp_index() * kPiece;
  Accumulator<P::kStreamed> c;
  Fragment a[P::kTerms];
  Fragment b[P::kTerms];
  for (int k = 0; k < used.columns; k += kPiece) {
#pragma unroll
    for (int t = 0; t < P::kTerms; ++t) a[t] = ldmatrix(quarters_down(owned.term[t], row, k, lane));
#pragma unroll
    for (int n = 0; n < P::kStreamed; n += kPiece) {
      if (n >= used.rows) continue;
#pragma unroll
      for (int t = 0; t < P::kTerms; ++t) {
        b[t] = ldmatrix(quarters_across(streamed.term[t], n, k, lane));
      }
      multiply_terms<P>(c, n / kPiece, a, b);
    }
  }
  return c;
}

// sums += weights streamed, where `used` is the extent of `streamed`.
template <class P>
ATTNCHECK_DEVICE void add_weighted(Accumulator<kMaxHeadDim>& sums,
                                   Accumulator<P::kStreamed> weights,
                                   SplitTile<P, P::kStreamed>& streamed, Extent used) {
  using T = typename P::Term;
  const int lane = lane_index();
  Fragment a[P::kStreamed / kPiece][P::kTerms];
#pragma unroll
  for (int t = 0; t < P::kTerms; ++t) {
    const auto operand = round_to_operand<T>(weights, used.rows);
#pragma unroll
    for (int k = 0; k < P::kStreamed / kPiece; ++k) a[k][t] = operand.piece[k];
    if (t + 1 == P::kTerms) continue;
    for_each(weights, used.rows, [](float& x, Cell /*cell*/) { x -= to_float(round_to<T>(x)); });
  }
#pragma unroll
  for (int k = 0; k < P::kStreamed; k += kPiece) {
#pragma unroll
    for (int n = 0; n < kMaxHeadDim; n += kPiece) {
      if (k >= used.rows || n >= used.columns) continue;
      Fragment b[P::kTerms];
#pragma unroll
      for (int t = 0; t < P::kTerms; ++t) {
        b[t] = ldmatrix_trans(quarters_down(streamed.term[t], k, n, lane));
      }
      multiply_terms<P>(sums, n / kPiece, a[k / kPiece], b);
    }
  }
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::cosine

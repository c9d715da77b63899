// What the scores pass leaves for the sweep: the operands of its products, as bf16 terms.
//
// `Most` is the most terms that a variant of a kernel has room for: 1 or kMostTerms.
#pragma once

#include "kernels/chunked/chunks.hpp"
#include "kernels/chunked/runs.hpp"
#include "kernels/device/rowwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// Each view is [term and batch, token, head, column], with rows that are contiguous and aligned.
struct Operands {
  View queries;       // e^G Q
  View reading_keys;  // e^G K, in the delta rule
  View writing_keys;  // e^(G[last] - G) K
  View values;        // V itself, where that is in this form already
  View scores;
  View inverse;   // in the delta rule
  float* decays;  // [slot, head, key]: e^G[last]
};

struct Forward {
  Params core;
  Operands operands;
};

inline Operands take_operands(const Params& p, Arena& arena) {
  const auto take = [&](int64_t columns) {
    const int64_t batches = p.terms * p.sequences.batches;
    return arena.take_like<Bfloat16>(
        {.element = Element::kBfloat16, .shape = {batches, p.sequences.tokens, p.heads, columns}});
  };
  const int64_t chunk = smaller<int64_t>(kTile, p.sequences.longest);
  return {.queries = take(p.k.columns()),
          .reading_keys = take(p.delta_rule ? p.k.columns() : 0),
          .writing_keys = take(p.k.columns()),
          .values = p.terms == 1 ? packed_view<Bfloat16>(p.v, arena) : take(p.v.columns()),
          .scores = take(chunk),
          .inverse = take(p.delta_rule ? chunk : 0),
          .decays = arena.take<float>(p.slots * p.heads * p.k.columns())};
}

ATTNCHECK_DEVICE float* decays_of(const Forward& f, const Chunk& chunk) {
  return f.operands.decays + (chunk.slot * chunk.heads + chunk.head) * f.core.k.columns();
}

template <int Most>
ATTNCHECK_DEVICE int terms_of(const Params& p) {
  return Most == 1 ? 1 : p.terms;
}

// The terms of a run, or of a lane's share of a piece.
template <int Most>
struct Split {
  alignas(16) Fragment term[Most];
};

template <int Most>
ATTNCHECK_DEVICE Split<Most> split(Run run, int terms) {
  Split<Most> result{};
#pragma unroll
  for (int t = 0; t < Most; ++t) {
    if (t >= terms) continue;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result.term[t].pair[i] = take_term(run.x[2 * i], run.x[2 * i + 1], t + 1 == terms);
    }
  }
  return result;
}

// Adds a b to the columns from 16 `piece` on. Terms i and j give about 2^-8(i + j) of it. They are
// summed apart, the smallest first, so that the tensor cores truncate at full size only once.
template <int Most, int Columns>
ATTNCHECK_DEVICE void multiply(Accumulator<Columns>& c, int piece, const Split<Most>& a,
                               const Split<Most>& b, int terms) {
  if constexpr (Most == 1) {
    multiply_pieces<Bfloat16>(c, piece, a.term[0], b.term[0]);
  } else {
    Accumulator<kPiece> sum;
#pragma unroll
    for (int order = Most - 1; order >= 0; --order) {
      if (order >= terms) continue;
#pragma unroll
      for (int i = 0; i <= order; ++i) {
        multiply_pieces<Bfloat16>(sum, 0, a.term[i], b.term[order - i]);
      }
    }
    for_each(sum, kPiece, [&](float x, Cell cell) { c.x[2 * piece + cell.n][cell.i] += x; });
  }
}

// A chunk's rows of an operand, and the pitch of its terms.
struct Packed {
  Bfloat16* first;
  int64_t term_stride;
  int64_t row_stride;
  int columns;

  // The last run of a row may reach into its padding.
  template <int Most>
  ATTNCHECK_DEVICE void store(int row, int column, const Run& run, int terms) const {
    const Split<Most> parts = split<Most>(run, terms);
#pragma unroll
    for (int t = 0; t < Most; ++t) {
      if (t >= terms) continue;
      const uint32_t* pair = parts.term[t].pair;
      *reinterpret_cast<Words*>(first + t * term_stride + row * row_stride +
                                column) = {{pair[0], pair[1], pair[2], pair[3]}};
    }
  }
};

ATTNCHECK_DEVICE Packed packed(const Params& p, const Chunk& chunk, const View& operand) {
  return {.first = operand.address<Bfloat16>({chunk.batch, chunk.first, chunk.head}),
          .term_stride = p.sequences.batches * operand.stride[0],
          .row_stride = operand.stride[1],
          .columns = operand.columns()};
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET

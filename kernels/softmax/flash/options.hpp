// The options on a warp's tile of pairs.
#pragma once

#include "kernels/softmax/flash/params.hpp"
#include "kernels/softmax/pairs.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

// Stands for the Sequence in a kernel without options, of which it leaves no code behind.
struct Dense {};

template <class S>
inline constexpr bool kHasOptions = std::is_same_v<S, Sequence>;

// Whole tiles have a loop of their own, in which every extent is a constant and no branch parts the
// products. It is worth padding a head dim to D, as long as that is less than twice the work. With
// options, the loops over pairs would hide the gain.
template <int D, class S>
ATTNCHECK_DEVICE bool takes_whole_tiles(const Problem& problem) {
  return !kHasOptions<S> && smaller(problem.head_dim, problem.value_dim) > D / 2;
}

ATTNCHECK_DEVICE Params narrowed(const Params& whole, const Sequence& sequence) {
  Params p = narrowed_operands(whole, sequence);
  p.dq_sums = narrowed(p.dq_sums, sequence.queries);
  return p;
}

// As for_each, but visit(n, i, row, column) is compiled once and not for each element, since the
// options take much code. The tiles that it indexes then pass through local memory.
template <class Visit>
ATTNCHECK_DEVICE void for_each_rolled(int columns, Visit visit) {
  const int lane = lane_index();
  const int elements = static_cast<int>(ceil_div(columns, kPiece)) * 8;
#pragma unroll 1
  for (int element = 0; element < elements; ++element) {
    const int n = element / 4;
    const int i = element % 4;
    visit(n, i, lane / kQuad + i / 2 * 8, n * 8 + lane % kQuad * 2 + i % 2);
  }
}

// Turns Q K^T into scores, with -inf for hidden pairs and for padding. `corner` is its first pair.
template <int Keys>
ATTNCHECK_DEVICE void score_tile(Accumulator<Keys>& s, const Sequence& sequence, float scale,
                                 Pair corner, int keys) {
  Accumulator<Keys> local = s;
  for_each_rolled(keys, [&](int n, int i, int row, int column) {
    const Pair pair{corner.head, corner.query + row, corner.key + column};
    local.x[n][i] = score_of(sequence, pair, rounded_product(local.x[n][i], scale)).value;
  });
  s = local;
}

template <int Keys>
ATTNCHECK_DEVICE void drop_weights(Accumulator<Keys>& weights, const Sequence& sequence,
                                   Pair corner, int keys) {
  if (sequence.options.dropout.threshold == 0) return;
  Accumulator<Keys> local = weights;
  for_each_rolled(keys, [&](int n, int i, int row, int column) {
    local.x[n][i] *=
        dropout_factor(sequence, {corner.head, corner.query + row, corner.key + column});
  });
  weights = local;
}

// Turns K Q^T into P^T after dropout, and V dO^T into dS^T before the softcap.
template <int Queries>
ATTNCHECK_DEVICE void differentiate_tile(Accumulator<Queries>& s, Accumulator<Queries>& dp,
                                         const Params& p, const Sequence& sequence, Pair corner,
                                         int queries) {
  Accumulator<Queries> local[2] = {s, dp};
  for_each_rolled(queries, [&](int n, int i, int row, int column) {
    const Pair pair{corner.head, corner.query + column, corner.key + row};
    const float scaled = rounded_product(local[0].x[n][i], p.problem.scale);
    const PairGradient found =
        gradient_of<kWeights>(sequence, pair, p.statistics, scaled, local[1].x[n][i]);
    local[0].x[n][i] = found.weight;
    local[1].x[n][i] = found.d_scaled;
  });
  s = local[0];
  dp = local[1];
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash

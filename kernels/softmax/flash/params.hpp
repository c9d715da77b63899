// What the flash kernels are given, and how their workspace is laid out.
#pragma once

#include "kernels/softmax/flash/transfer.hpp"
#include "kernels/softmax/sequence.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

using namespace training;

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
// The rows that a block owns: keys in the backward pass, queries for dbias.
inline constexpr int kBlockRows = kWarps * kPiece;

// Weights below 2^-126 become 0, which the profile allows, and which saves three instructions each.
inline constexpr Underflow kWeights = Underflow::kFlushed;

// How the key tiles' contributions to dQ are added up.
enum class DqOrder {
  kAny,    // one block for each key tile, and all add to one sum
  kFixed,  // a few blocks, each of which adds its key tiles in turn to a sum of its own
};

inline constexpr int64_t kFixedOrderSplits = 4;

struct Params {
  Problem problem;
  Options options;
  View q, k, v, d_o;  // packed, in the compute type
  RowStatistics* statistics;
  int64_t splits;  // the blocks that share out one head's key tiles
  int64_t dq_copies;
  int64_t dq_pieces;  // of 16 channels, in a head
  View dq_sums;       // fp32 [dq_copies b, tq, hq dq_pieces, 16], before the scale
};

template <class T, int D>
Params plan(const Problem& problem, const Options& options, DqOrder order, Arena& arena) {
  const int64_t key_tiles = ceil_div(options.keys.most, kBlockRows);
  const bool fixed = order == DqOrder::kFixed;
  const int64_t splits = fixed ? smaller(key_tiles, kFixedOrderSplits) : key_tiles;
  const int64_t dq_copies = fixed ? splits : 1;
  const int d = problem.dq.columns();
  const int64_t dq_pieces = ceil_div(d > D / 2 ? D : d, kPiece);  // Whole tiles add to all of D.
  View sums = problem.dq;
  sums.shape[0] *= dq_copies;
  sums.shape[2] *= dq_pieces;
  sums.shape[3] = kPiece;
  return {.problem = problem,
          .options = options,
          .q = packed_view<T>(problem.q, arena),
          .k = packed_view<T>(problem.k, arena),
          .v = packed_view<T>(problem.v, arena),
          .d_o = packed_view<T>(problem.d_o, arena),
          .statistics = arena.take<RowStatistics>(problem.q.rows()),
          .splits = splits,
          .dq_copies = dq_copies,
          .dq_pieces = dq_pieces,
          .dq_sums = arena.take_like<float>(sums)};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash

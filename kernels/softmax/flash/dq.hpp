// The fp32 sums to which the backward pass adds dQ, and the kernels that clear and finish them.
//
// They are stored as [copies b, hq, pieces, tq, 16], and a piece's 16 channels in the order in
// which a quad holds them. A lane then adds 16 bytes at once, and a warp 512 that are contiguous.
#pragma once

#include "kernels/softmax/flash/params.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

inline constexpr int kClearThreads = 128;

static ATTNCHECK_KERNEL void clear_dq_kernel(const View sums) {
  const int64_t run = block_index().x * kClearThreads + thread_index();
  if (run * kRun < sums.rows() * kPiece) static_cast<Run<float>*>(sums.data)[run] = {};
}

inline void clear_dq(Queue& queue, const View& sums) {
  const int64_t blocks = ceil_div(sums.rows() * kPiece / kRun, kClearThreads);
  if (blocks > 0)
    launch(queue, clear_dq_kernel, {.grid = {blocks}, .threads = kClearThreads}, sums);
}

// Where one copy holds the piece of `query` that starts at `column`.
ATTNCHECK_DEVICE Row dq_piece(const Params& p, int64_t copy, Row query, int column) {
  return {.batch = copy * p.problem.batch + query.batch,
          .token = query.token,
          .head = query.head * p.dq_pieces + column / kPiece};
}

// Adds the `used` part of a strip, whose corner is at the piece `first`.
template <int Columns>
ATTNCHECK_DEVICE void add_to_sums(const View& sums, Row first, const Accumulator<Columns>& dq,
                                  Extent used) {
  const int lane = lane_index();
  float* own = static_cast<float*>(sums.data) + first.batch * sums.stride[0] +
               first.head * sums.stride[2] + first.token * kPiece + lane * 4;
#pragma unroll
  for (int n = 0; n < Columns / 8; n += 2, own += sums.stride[2]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      if (n * 8 >= used.columns || lane / kQuad + i * 4 >= used.rows) continue;
      atomic_add_four(own + i * 4 * kPiece,
                      {dq.x[n][i], dq.x[n][i + 1], dq.x[n + 1][i], dq.x[n + 1][i + 1]});
    }
  }
}

// dQ = scale (the copies of the sum, added in order). Rows count in the order of the sums.
static ATTNCHECK_KERNEL void finish_dq_kernel(const Params p) {
  const View& dq = p.problem.dq;
  if (assigned_row() >= dq.rows()) return;
  const int64_t plane = assigned_row() / dq.shape[1];
  const Row row{plane / dq.shape[2], assigned_row() % dq.shape[1], plane % dq.shape[2]};
  for (int c = assigned_column() * kPiece; c < dq.columns(); c += kRowLanes * kPiece) {
    Run<float> sum[2] = {};
    for (int64_t copy = 0; copy < p.dq_copies; ++copy) {
      const auto* stored =
          reinterpret_cast<const Run<float>*>(p.dq_sums.address<float>(dq_piece(p, copy, row, c)));
      const Run<float> part[2] = {stored[0], stored[1]};
#pragma unroll
      for (int i = 0; i < kPiece; ++i)
        sum[i / 2 % 2].x[i / 4 * 2 + i % 2] += part[i / kRun].x[i % kRun];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (float& x : sum[half].x) x *= p.problem.scale;
      store_run(dq, row, c + half * kRun, sum[half]);
    }
  }
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash

// The matrix products of all the tiles of a batch, in fp64.
#pragma once

#include "reference/softmax/gpu/batch.hpp"
#include "reference/softmax/gpu/block.hpp"

namespace attncheck::softmax::gpu {

// A block computes this much of a product, and each thread kSide × kSide elements of that.
inline constexpr int kBlockLines = 32;
inline constexpr int kBlockColumns = 64;
inline constexpr int kSide = 4;
inline constexpr int kAcross = kBlockColumns / kSide;  // threads
static_assert(kBlockLines * kBlockColumns == kThreads * kSide * kSide);

struct Patch {
  double x[kSide][kSide] = {};

  // Calls visit(i, j, element) for the thread's elements that lie within that size.
  template <class Visit>
  __device__ void each_element(int64_t lines, int64_t columns, Visit visit) const {
#pragma unroll
    for (int n = 0; n < kSide * kSide; ++n) {
      const int i = int(threadIdx.x) / kAcross * kSide + n / kSide;
      const int j = int(threadIdx.x) % kAcross + n % kSide * kAcross;
      if (i < lines && j < columns) visit(i, j, x[n / kSide][n % kSide]);
    }
  }
};

// Σ a(i, k) b(k, j) over `depth` terms, for i < lines and j < columns. Neighbouring threads read
// neighbouring k of `a`, and of `b` if it is Transposed.
template <bool Transposed, class A, class B>
__device__ Patch multiply(int64_t lines, int64_t columns, int64_t depth, A a, B b) {
  constexpr int kDepth = 16;
  // The odd lengths spread a column over the banks.
  __shared__ double left[kDepth][kBlockLines + 1];
  __shared__ double right[kDepth][kBlockColumns + 1];
  const int down = int(threadIdx.x) / kAcross * kSide;
  const int across = int(threadIdx.x) % kAcross;
  Patch patch;
  for (int first = 0; first < depth; first += kDepth) {
    each(int64_t{kDepth} * kBlockLines, [&](int n) {
      const int i = n / kDepth, k = n % kDepth;
      left[k][i] = i < lines && first + k < depth ? a(i, first + k) : 0;
    });
    each(int64_t{kDepth} * kBlockColumns, [&](int n) {
      const int j = Transposed ? n / kDepth : n % kBlockColumns;
      const int k = Transposed ? n % kDepth : n / kBlockColumns;
      right[k][j] = j < columns && first + k < depth ? b(first + k, j) : 0;
    });
    __syncthreads();
    for (int k = 0; k < kDepth && down < lines; ++k) {
#pragma unroll
      for (int n = 0; n < kSide * kSide; ++n) {
        double& sum = patch.x[n / kSide][n % kSide];
        sum = std::fma(left[k][down + n / kSide], right[k][across + n % kSide * kAcross], sum);
      }
    }
    __syncthreads();
  }
  return patch;
}

using Input = Factor Head::*;

// scale · a[lines] · b[columns]ᵀ
struct DotJob {
  Input a;
  Input b;
  double* result;
  double scale;
  Form::Kind kind = Form::value;
  bool floored = true;  // whether sizes have their input's floor
  int64_t step = 0;     // unless 0: the sum of the sizes of the sums of this many channels each
};

// The grid is tiles × columns × lines.
__global__ void dot_products(const __grid_constant__ Batch batch, const DotJob job) {
  const Tile& tile = batch.tiles[blockIdx.x];
  const Factor& a = tile.head->*job.a;
  const Factor& b = tile.head->*job.b;
  const Form of_a{job.kind, job.floored ? a.floor : 0};
  const Form of_b{job.kind, job.floored ? b.floor : 0};
  const int64_t line = int64_t{blockIdx.z} * kBlockLines;
  const int64_t step = job.step > 0 ? job.step : a.width;
  if (line >= tile.lines) return;
  for (int column = int(blockIdx.y) * kBlockColumns; column < tile.columns();
       column += int(gridDim.y) * kBlockColumns) {
    for (int64_t channel = 0; channel < a.width; channel += step) {
      const double* down = a.value + (tile.first_line + line) * a.stride + channel;
      const Patch patch = multiply<true>(
          tile.lines - line, tile.columns() - column, min(step, a.width - channel),
          [&](int i, int c) { return of_a(down[i * a.stride + c]); },
          [&](int c, int j) {
            return of_b(b.value[tile.row_of(column + j) * b.stride + channel + c]);
          });
      patch.each_element(tile.lines - line, tile.columns() - column, [&](int i, int j, double x) {
        double& result = job.result[tile.first_pair(line + i) + column + j];
        x *= job.scale;
        result = job.step == 0 ? x : (channel > 0 ? result : 0) + abs(x);
      });
    }
  }
}

// x · form(b[columns]), for each part of `step` columns by itself.
struct SumJob {
  enum Change { none, squared, nonzero };

  const double* x;
  Input b;
  double* result;
  Form::Kind kind;
  int64_t step = kStretch;
  Change change = none;  // of x
};

// The grid is tiles × parts × (lines, channels).
__global__ void partial_sums(const __grid_constant__ Batch batch, const SumJob job) {
  const Tile& tile = batch.tiles[blockIdx.x];
  const Factor& b = tile.head->*job.b;
  const Form form = b.form(job.kind);
  const int64_t blocks_across = parts_of(batch.width, kBlockColumns);
  const int64_t line = blockIdx.z / blocks_across * kBlockLines;
  const int64_t channel = blockIdx.z % blocks_across * kBlockColumns;
  if (line >= tile.lines || channel >= b.width) return;
  const int64_t in_range = parts_of(tile.length, job.step);
  for (int64_t part = blockIdx.y; part < tile.parts(job.step); part += gridDim.y) {
    const int64_t offset = part % in_range * job.step;
    const int column = int(part / in_range * tile.length + offset);
    const double* rows = b.value + tile.row_of(column) * b.stride + channel;
    const Patch patch = multiply<false>(
        tile.lines - line, b.width - channel, min(job.step, tile.length - offset),
        [&](int i, int j) {
          const double x = job.x[tile.first_pair(line + i) + column + j];
          if (job.change == SumJob::nonzero) return double(x != 0);
          return job.change == SumJob::squared ? square(x) : x;
        },
        [&](int j, int c) { return form(rows[j * b.stride + c]); });
    patch.each_element(tile.lines - line, b.width - channel, [&](int i, int c, double x) {
      job.result[(tile.first_part(line + i, job.step) + part) * batch.width + channel + c] = x;
    });
  }
}

}  // namespace attncheck::softmax::gpu

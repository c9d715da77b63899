// Split-KV: how a sequence's keys are divided, and the kernel that combines the parts.
#pragma once

#include "kernels/decode/slab.hpp"
#include "kernels/device/occupancy.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

// Where the number of splits is ours to choose.
inline constexpr int kFewestSplitKeys = 256;
inline constexpr int kMostSplits = 64;

// The keys in each split. Only the sequence's own length counts, so the rest of the batch can add
// nothing but empty splits.
ATTNCHECK_DEVICE int64_t split_keys(const Problem& p, int length) {
  if (p.splits > 0) return ceil_div(length, p.splits);
  return larger<int64_t>(kFewestSplitKeys, round_up(ceil_div(length, kMostSplits), kTileKeys));
}

// No sequence has more splits that hold a key.
inline int split_count(const Problem& p) {
  if (p.splits > 0) return smaller(p.splits, p.keys.most);
  return static_cast<int>(smaller<int64_t>(kMostSplits, ceil_div(p.keys.most, kFewestSplitKeys)));
}

// The total weight of some keys, exp(max) sum. It stays in two parts, because in fp32 log(sum)
// vanishes beside a large maximum.
struct alignas(8) Mass {
  float max = -kInfinity;
  float sum = 0;

  // Without a visible key, subtracting the maximum would give inf - inf.
  ATTNCHECK_DEVICE float weight(float score) const {
    return exponential(score - (max == -kInfinity ? 0 : max));
  }
  ATTNCHECK_DEVICE float weight(const Mass& part) const {
    return rounded_product(part.sum, weight(part.max));
  }
  ATTNCHECK_DEVICE float share(float weight) const { return sum == 0 ? 0 : weight / sum; }
};

struct Params {
  Problem problem;
  int splits;
  Mass* masses;    // [b, tq, hq, splits]
  float* outputs;  // [b, tq, hq, splits, dv]: normalised, and of no meaning where the mass is 0

  ATTNCHECK_DEVICE int64_t first_part(int64_t sequence, int64_t token, int64_t head) const {
    return ((sequence * problem.queries.most + token) * problem.hq + head) * splits;
  }
};

inline constexpr int kCombineThreads = 128;

// One block for each output row. The splits are added in order, so empty ones change no bit.
static ATTNCHECK_KERNEL void ATTNCHECK_LAUNCH_BOUNDS(kCombineThreads, 8)
    combine_kernel(const Params params) {
  const Problem& p = params.problem;
  const int64_t head = block_index().x % p.hq;
  const int64_t token = block_index().x / p.hq % p.queries.most;
  const int64_t sequence = block_index().x / p.hq / p.queries.most;
  const Span queries = p.queries.of(sequence);
  if (token >= queries.length) return;
  const Mass* parts = params.masses + params.first_part(sequence, token, head);
  const float* outputs = params.outputs + params.first_part(sequence, token, head) * p.v.width;

  const float sink = p.sinks.present() ? p.sinks.load({head, 0, 0}, 0) : -kInfinity;
  Mass total{.max = sink};
  for (int s = lane_index(); s < params.splits; s += kWarpSize) {
    total.max = larger(total.max, parts[s].max);
  }
  total.max = max_across<kWarpSize>(total.max);
  if (thread_index() >= p.v.width) return;
  total.sum = total.weight(sink);
#pragma unroll 8
  for (int s = 0; s < params.splits; ++s) total.sum += total.weight(parts[s]);

  const Row row = queries.row(token, head);
  if (thread_index() == 0 && p.lse.present()) {
    p.lse.store(row, 0, total.max + natural_log(total.sum));
  }
  const float inverse_sum = total.share(1);
  for (int column = thread_index(); column < p.v.width; column += kCombineThreads) {
    float o = 0;
    const float* output = outputs + column;
#pragma unroll 16
    for (int s = 0; s < params.splits; ++s, output += p.v.width) {
      const float stored = *output;  // Wanted or not, so that no load waits for another.
      const float part = parts[s].sum == 0 ? 0 : stored;
      o = multiply_add(rounded_product(total.weight(parts[s]), inverse_sum), part, o);
    }
    p.o.store(row, column, o + 0.0F);  // An empty split would turn -0 into 0, so this always does.
  }
}

}  // namespace decode
}  // namespace attncheck::inline ATTNCHECK_TARGET

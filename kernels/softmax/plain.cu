// `plain`: softmax attention in fp32 arithmetic, with one warp for each row of each output.
//
// Every output row is a weighted sum of input rows. The warp takes the terms a chunk at a time:
// its lanes first share out the weights, and then the columns of the sum.
#include <vector>

#include "kernels/softmax/statistics.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace plain {

constexpr int kMaxHeadDim = 576;
constexpr int kChunk = 256;

struct Params {
  Problem problem;
  View q, k, v, d_o;  // packed, in fp32
  View o;             // before it is rounded to its own dtype
  RowStatistics* statistics;
};

// The sum of a[i] b[i stride], in four independent parts.
ATTNCHECK_DEVICE float dot(const float* a, const float* b, int64_t stride, int count) {
  float part[4] = {};
  int i = 0;
  for (; i + 4 <= count; i += 4) {
#pragma unroll
    for (int j = 0; j < 4; ++j) part[j] = multiply_add(a[i + j], b[(i + j) * stride], part[j]);
  }
  float sum = (part[0] + part[1]) + (part[2] + part[3]);
  for (; i < count; ++i) sum = multiply_add(a[i], b[i * stride], sum);
  return sum;
}

// In shared memory. Lane l owns columns l, l + 32, ... of the sum.
struct WeightedSum {
  float weight[kChunk];
  float sum[kMaxHeadDim];

  ATTNCHECK_DEVICE void clear(int columns) {
    for (int c = lane_index(); c < columns; c += kWarpSize) sum[c] = 0;
  }

  // sum = keep sum + the weighted `count` rows of `x` from `first` on.
  ATTNCHECK_DEVICE void add(const View& x, Row first, int count, float keep = 1) {
    block_barrier();  // All weights are written.
    for (int c = lane_index(); c < x.columns(); c += kWarpSize) {
      sum[c] = keep * sum[c] + dot(weight, x.address<float>(first, c), x.stride[1], count);
    }
    block_barrier();  // All weights are read.
  }

  ATTNCHECK_DEVICE void store(const View& to, Row row, float factor) const {
    for (int c = lane_index(); c < to.columns(); c += kWarpSize) to.store(row, c, factor * sum[c]);
  }
};

// S = scale Q K^T
ATTNCHECK_DEVICE float score(const Params& p, Row query, Row key) {
  const float product = dot(p.q.address<float>(query), p.k.address<float>(key), 1, p.q.columns());
  return rounded_product(p.problem.scale, product);
}

// dS = P (dO V^T - delta)
ATTNCHECK_DEVICE float score_gradient(const Params& p, Row query, Row key, float probability) {
  const float dp = dot(p.d_o.address<float>(query), p.v.address<float>(key), 1, p.v.columns());
  return probability * (dp - p.statistics[statistics_index(p.problem, query)].delta);
}

ATTNCHECK_DEVICE float probability(const Params& p, Row query, Row key) {
  return p.statistics[statistics_index(p.problem, query)].probability(score(p, query, key));
}

ATTNCHECK_DEVICE Row later(Row row, int steps) { return {row.batch, row.token + steps, row.head}; }

// O = softmax(S) V
ATTNCHECK_KERNEL void forward_kernel(const Params p) {
  const Problem& problem = p.problem;
  const Row query = p.q.row(block_index().x);
  const int64_t key_end = problem.mask.key_end(query.token);
  const int lane = lane_index();
  auto& o = shared_memory<WeightedSum>();
  o.clear(problem.value_dim);

  OnlineSoftmax softmax;
  for (Row key{query.batch, 0, query.head / problem.group}; key.token < key_end;
       key.token += kChunk) {
    const int count = count_below(key_end, key.token, kChunk);
    float max = -kInfinity;
    for (int j = lane; j < count; j += kWarpSize) {
      o.weight[j] = score(p, query, later(key, j));
      max = larger(max, o.weight[j]);
    }
    const float correction = softmax.raise_max(max_across<kWarpSize>(max));
    for (int j = lane; j < count; j += kWarpSize) {
      o.weight[j] = softmax.weight(o.weight[j]);
      softmax.sum += o.weight[j];
    }
    o.add(p.v, key, count, correction);
  }
  softmax.sum = sum_across<kWarpSize>(softmax.sum);

  o.store(problem.o, query, softmax.inverse_sum());
  if (p.o.present()) o.store(p.o, query, softmax.inverse_sum());
  if (lane == 0) finish_row(problem, p.statistics, query, softmax);
}

// dQ = scale dS K
ATTNCHECK_KERNEL void dq_kernel(const Params p) {
  const Problem& problem = p.problem;
  const Row query = p.q.row(block_index().x);
  const int64_t key_end = problem.mask.key_end(query.token);
  auto& dq = shared_memory<WeightedSum>();
  dq.clear(problem.head_dim);

  for (Row first{query.batch, 0, query.head / problem.group}; first.token < key_end;
       first.token += kChunk) {
    const int count = count_below(key_end, first.token, kChunk);
    for (int j = lane_index(); j < count; j += kWarpSize) {
      const Row key = later(first, j);
      dq.weight[j] = score_gradient(p, query, key, probability(p, query, key));
    }
    dq.add(p.k, first, count);
  }
  dq.store(problem.dq, query, problem.scale);
}

struct KeySums {
  WeightedSum dk;
  WeightedSum dv;
};

// dK = scale dS^T Q and dV = P^T dO, summed over the query heads that share the key.
ATTNCHECK_KERNEL void dk_dv_kernel(const Params p) {
  const Problem& problem = p.problem;
  const Row key = p.k.row(block_index().x);
  auto& [dk, dv] = shared_memory<KeySums>();
  dk.clear(problem.head_dim);
  dv.clear(problem.value_dim);

  for (int64_t head = key.head * problem.group; head < (key.head + 1) * problem.group; ++head) {
    for (Row first{key.batch, problem.mask.query_begin(key.token), head};
         first.token < problem.mask.tq; first.token += kChunk) {
      const int count = count_below(problem.mask.tq, first.token, kChunk);
      for (int i = lane_index(); i < count; i += kWarpSize) {
        const Row query = later(first, i);
        dv.weight[i] = probability(p, query, key);
        if (problem.dk.present()) dk.weight[i] = score_gradient(p, query, key, dv.weight[i]);
      }
      if (problem.dk.present()) dk.add(p.q, first, count);
      if (problem.dv.present()) dv.add(p.d_o, first, count);
    }
  }
  if (problem.dk.present()) dk.store(problem.dk, key, problem.scale);
  if (problem.dv.present()) dv.store(problem.dv, key, 1);
}

Params plan(const Problem& problem, Arena& arena) {
  return {.problem = problem,
          .q = packed_view<float>(problem.q, arena),
          .k = packed_view<float>(problem.k, arena),
          .v = packed_view<float>(problem.v, arena),
          .d_o = packed_view<float>(problem.d_o, arena),
          .o = arena.take_like<float>(problem.d_o),
          .statistics = arena.take<RowStatistics>(problem.q.rows())};
}

void launch_warps(Queue& queue, void (*kernel)(Params), int64_t rows, const Params& p) {
  if (rows == 0) return;
  launch(queue, kernel, {.grid = {rows}, .threads = kWarpSize, .shared_bytes = sizeof(KeySums)}, p);
}

const char* supports(const attncheck_call* call) {
  const Problem problem = read_problem(call);
  if (larger(problem.head_dim, problem.value_dim) > kMaxHeadDim) return "head dims end at 576";
  return common_refusal(problem);
}

size_t workspace_bytes(const attncheck_call* call) {
  Arena arena;
  plan(read_problem(call), arena);
  return arena.used;
}

const char* forward(const attncheck_call* call) {
  Arena arena{.base = call->workspace};
  const Params p = plan(read_problem(call), arena);
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  pack<float>(queue, p.problem.q, p.q);
  pack<float>(queue, p.problem.k, p.k);
  pack<float>(queue, p.problem.v, p.v);
  launch_warps(queue, forward_kernel, p.q.rows(), p);
  return queue.error;
}

const char* backward(const attncheck_call* call) {
  Arena arena{.base = call->workspace};
  const Params p = plan(read_problem(call), arena);
  const Problem& problem = p.problem;
  if (!problem.wants_gradients()) return nullptr;
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  pack<float>(queue, problem.d_o, p.d_o);
  launch_rowwise(queue, delta_kernel<float>, p.q.rows(),
                 {.problem = problem, .o = p.o, .d_o = p.d_o, .statistics = p.statistics});
  if (problem.dq.present()) launch_warps(queue, dq_kernel, p.q.rows(), p);
  if (problem.dk.present() || problem.dv.present()) {
    launch_warps(queue, dk_dv_kernel, p.k.rows(), p);
  }
  return queue.error;
}

}  // namespace plain

std::vector<const attncheck_kernel*> plain_kernels() {
  static const attncheck_kernel kernel{
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = "plain",
      .summary = "fp32 arithmetic, one warp for each output row",
      .op = "softmax_attention",
      .device = ATTNCHECK_DEVICE_NAME,
      .profile = "fp32",
      .domain = "d<=576 dv<=576",
      .deterministic = "o lse dq dk dv",
      .batch_invariant = "o lse dq dk dv",
      .supports = plain::supports,
      .workspace_bytes = plain::workspace_bytes,
      .forward = plain::forward,
      .backward = plain::backward,
  };
  return {&kernel};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

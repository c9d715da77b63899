// `plain`: softmax attention in fp32 arithmetic, with one warp for each row of each output.
//
// Every output row is a weighted sum of input rows. The warp takes the terms a chunk at a time:
// its lanes first share out the weights, and then the columns of the sum.
#include <vector>

#include "kernels/softmax/deltas.hpp"
#include "kernels/softmax/pairs.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace plain {

using namespace training;

constexpr int kMaxHeadDim = 576;
constexpr int kChunk = 256;

struct Params {
  Problem problem;
  Options options;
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

// Below, `p` is narrowed to `sequence`.
ATTNCHECK_DEVICE Row query_of(Pair pair) { return {0, pair.query, pair.head}; }

ATTNCHECK_DEVICE Row key_of(const Params& p, Pair pair) {
  return {0, pair.key, pair.head / p.problem.group};
}

// scale q . k
ATTNCHECK_DEVICE float scaled_product(const Params& p, Pair pair) {
  const float product = dot(p.q.address<float>(query_of(pair)), p.k.address<float>(key_of(p, pair)),
                            1, p.q.columns());
  return rounded_product(p.problem.scale, product);
}

ATTNCHECK_DEVICE PairGradient gradient(const Params& p, const Sequence& sequence, Pair pair) {
  const float dp = dot(p.d_o.address<float>(query_of(pair)), p.v.address<float>(key_of(p, pair)), 1,
                       p.v.columns());
  return gradient_of(sequence, pair, p.statistics, scaled_product(p, pair), dp);
}

// The block's row, when the grid is [sequences, the most tokens, heads].
ATTNCHECK_DEVICE Row block_row(const Lengths& tokens, int64_t heads) {
  const int64_t block = block_index().x;
  return {block / heads / tokens.most, block / heads % tokens.most, block % heads};
}

// O = softmax(S) V
ATTNCHECK_KERNEL void forward_kernel(const Params whole) {
  const auto [index, token, head] = block_row(whole.options.queries, whole.problem.hq);
  const Sequence sequence = sequence_of(whole.options, index);
  if (token >= sequence.queries.length) return;
  const Params p = narrowed_operands(whole, sequence);
  const int64_t key_end = p.problem.mask.key_end(token);
  const int lane = lane_index();
  auto& o = shared_memory<WeightedSum>();
  o.clear(p.problem.value_dim);

  OnlineSoftmax softmax;
  add_sink(softmax, whole.options, head, lane == 0);
  for (int64_t first = sequence.key_begin(token); first < key_end; first += kChunk) {
    const int count = count_below(key_end, first, kChunk);
    float max = -kInfinity;
    for (int j = lane; j < count; j += kWarpSize) {
      const Pair pair{head, token, first + j};
      o.weight[j] = score_of(sequence, pair, scaled_product(p, pair)).value;
      max = larger(max, o.weight[j]);
    }
    const float correction = softmax.raise_max(max_across<kWarpSize>(max));
    for (int j = lane; j < count; j += kWarpSize) {
      const float weight = softmax.weight(o.weight[j]);
      softmax.sum += weight;
      o.weight[j] = weight * dropout_factor(sequence, {head, token, first + j});
    }
    o.add(p.v, key_of(p, {head, token, first}), count, correction);
  }
  softmax.sum = sum_across<kWarpSize>(softmax.sum);

  const Row query{0, token, head};
  o.store(p.problem.o, query, softmax.inverse_sum());
  if (p.o.present()) o.store(narrowed(p.o, sequence.queries), query, softmax.inverse_sum());
  if (lane == 0) finish_row(p.problem, p.statistics, query, softmax);
}

// dQ = scale dS K
ATTNCHECK_KERNEL void dq_kernel(const Params whole) {
  const auto [index, token, head] = block_row(whole.options.queries, whole.problem.hq);
  const Sequence sequence = sequence_of(whole.options, index);
  if (token >= sequence.queries.length) return;
  const Params p = narrowed_operands(whole, sequence);
  const int64_t key_end = p.problem.mask.key_end(token);
  auto& dq = shared_memory<WeightedSum>();
  dq.clear(p.problem.head_dim);

  for (int64_t first = sequence.key_begin(token); first < key_end; first += kChunk) {
    const int count = count_below(key_end, first, kChunk);
    for (int j = lane_index(); j < count; j += kWarpSize) {
      dq.weight[j] = gradient(p, sequence, {head, token, first + j}).d_scaled;
    }
    dq.add(p.k, key_of(p, {head, token, first}), count);
  }
  dq.store(p.problem.dq, {0, token, head}, p.problem.scale);
}

struct KeySums {
  WeightedSum dk;
  WeightedSum dv;
};

// dK = scale dS^T Q and dV = P^T dO, summed over the query heads that share the key.
ATTNCHECK_KERNEL void dk_dv_kernel(const Params whole) {
  const auto [index, token, kv_head] = block_row(whole.options.keys, whole.problem.hkv);
  const Sequence sequence = sequence_of(whole.options, index);
  if (token >= sequence.keys.length) return;
  const Params p = narrowed_operands(whole, sequence);
  const Problem& problem = p.problem;
  const int64_t query_end = sequence.query_end(token);
  auto& [dk, dv] = shared_memory<KeySums>();
  dk.clear(problem.head_dim);
  dv.clear(problem.value_dim);

  for (int64_t head = kv_head * problem.group; head < (kv_head + 1) * problem.group; ++head) {
    for (int64_t first = problem.mask.query_begin(token); first < query_end; first += kChunk) {
      const int count = count_below(query_end, first, kChunk);
      for (int i = lane_index(); i < count; i += kWarpSize) {
        const PairGradient found = gradient(p, sequence, {head, first + i, token});
        dv.weight[i] = found.weight;
        dk.weight[i] = found.d_scaled;
      }
      if (problem.dk.present()) dk.add(p.q, {0, first, head}, count);
      if (problem.dv.present()) dv.add(p.d_o, {0, first, head}, count);
    }
  }
  if (problem.dk.present()) dk.store(problem.dk, {0, token, kv_head}, problem.scale);
  if (problem.dv.present()) dv.store(problem.dv, {0, token, kv_head}, 1);
}

// dbias = dS, summed over the sequences and heads that share it.
ATTNCHECK_KERNEL void dbias_kernel(const Params whole) {
  const View& dbias = whole.options.dbias;
  const Row row = dbias.row(block_index().x);
  const Sharers sequences = sharers(row.batch, dbias.shape[0], whole.options.sequences);
  const Sharers heads = sharers(row.head, dbias.shape[2], whole.problem.hq);
  for (int64_t key = lane_index(); key < dbias.shape[3]; key += kWarpSize) {
    float sum = 0;
    for (int64_t index = sequences.begin; index < sequences.end; ++index) {
      const Sequence sequence = sequence_of(whole.options, index);
      if (!in_window(sequence, {row.head, row.token, key})) continue;
      const Params p = narrowed_operands(whole, sequence);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        sum += gradient(p, sequence, {head, row.token, key}).d_score;
      }
    }
    dbias.store(row, static_cast<int>(key), sum);
  }
}

Params plan(const attncheck_call* call, Arena& arena) {
  const Problem problem = read_problem(call);
  return {.problem = problem,
          .options = read_options(call, problem),
          .q = packed_view<float>(problem.q, arena),
          .k = packed_view<float>(problem.k, arena),
          .v = packed_view<float>(problem.v, arena),
          .d_o = packed_view<float>(problem.d_o, arena),
          .o = arena.take_like<float>(problem.d_o),
          .statistics = arena.take<RowStatistics>(problem.q.rows())};
}

int64_t query_rows(const Params& p) {
  return p.options.sequences * p.options.queries.most * p.problem.hq;
}

void launch_warps(Queue& queue, void (*kernel)(Params), int64_t rows, const Params& p) {
  if (rows == 0) return;
  launch(queue, kernel, {.grid = {rows}, .threads = kWarpSize, .shared_bytes = sizeof(KeySums)}, p);
}

const char* supports(const attncheck_call* call) {
  const Problem problem = read_problem(call);
  if (larger(problem.head_dim, problem.value_dim) > kMaxHeadDim) return "head dims end at 576";
  if (const char* reason = common_refusal(problem)) return reason;
  return options_refusal(read_options(call, problem));
}

size_t workspace_bytes(const attncheck_call* call) {
  Arena arena;
  plan(call, arena);
  return arena.used;
}

const char* forward(const attncheck_call* call) {
  Arena arena{.base = call->workspace};
  const Params p = plan(call, arena);
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  pack<float>(queue, p.problem.q, p.q);
  pack<float>(queue, p.problem.k, p.k);
  pack<float>(queue, p.problem.v, p.v);
  launch_warps(queue, forward_kernel, query_rows(p), p);
  return queue.error;
}

const char* backward(const attncheck_call* call) {
  Arena arena{.base = call->workspace};
  const Params p = plan(call, arena);
  const Problem& problem = p.problem;
  if (!problem.d_o.present()) return nullptr;
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  pack<float>(queue, problem.d_o, p.d_o);
  find_deltas_and_dsinks<float>(
      queue, {.problem = problem, .o = p.o, .d_o = p.d_o, .statistics = p.statistics}, p.options);
  if (problem.dq.present()) launch_warps(queue, dq_kernel, query_rows(p), p);
  if (problem.dk.present() || problem.dv.present()) {
    launch_warps(queue, dk_dv_kernel, p.options.sequences * p.options.keys.most * problem.hkv, p);
  }
  launch_warps(queue, dbias_kernel, p.options.dbias.rows(), p);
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
      .options = training::kOptionNames,
      .deterministic = "o lse dq dk dv dbias dsinks",
      .batch_invariant = "o lse dq dk dv",
      .bit_equal = "varlen decode",
      .supports = plain::supports,
      .workspace_bytes = plain::workspace_bytes,
      .forward = plain::forward,
      .backward = plain::backward,
  };
  return {&kernel};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

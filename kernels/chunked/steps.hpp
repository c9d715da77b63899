// The elementwise steps between a call's tensors and the recurrence, and their adjoints.
#pragma once

#include <cmath>

#include "kernels/chunked/problem.hpp"
#include "kernels/recurrent/elementwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// Its exponential is 0 in fp32 already. A lower gate would only cost G its digits.
inline constexpr float kLowestGate = -128;

// Two neighbouring threads share a token of the chunk, and take its channels in turn.
inline constexpr int kTokenLanes = kThreads / kTile;
ATTNCHECK_DEVICE int own_token() { return thread_index() / kTokenLanes; }
ATTNCHECK_DEVICE int own_channel() { return thread_index() % kTokenLanes; }

// The sum of term(c) over a token's channels. Every lane calls it.
template <class Term>
ATTNCHECK_DEVICE float token_sum(int channels, Term term) {
  float sum = 0;
  for (int c = own_channel(); c < channels; c += kTokenLanes) sum += term(c);
  return sum_across<kTokenLanes>(sum);
}

template <class Value>
ATTNCHECK_DEVICE void fill_token(const Matrix& to, Value value) {
  for (int c = own_channel(); c < to.columns; c += kTokenLanes) to.store(own_token(), c, value(c));
}

// A log gate, and its derivatives.
struct LogGate {
  float value;
  float by_raw;  // and by the bias
  float by_rate;
};

ATTNCHECK_DEVICE LogGate log_gate(const Given& given, int64_t head, float raw) {
  if (given.gate == Gate::kRetention) return {log1pf(-power_of_two(-5 - static_cast<float>(head)))};
  if (!given.rate.present()) return {raw, 1};
  const float rate = given.rate.load({.head = head}, 0);
  if (given.gate == Gate::kStep) return {rate * raw, rate, raw};
  const float x = raw + given.bias.load({.head = head}, 0);
  const float gate = -exponential(rate) * linear::softplus(x);
  return {gate, -exponential(rate) * linear::sigmoid(x), gate};
}

// The sums of squares of a row, for l2norm. A row whose squares overflow is measured 2^70 times
// smaller, and its factor may lie below fp32's normal range.
struct Squares {
  float plain = 0;
  float shrunk = 0;

  ATTNCHECK_DEVICE void add(float x) {
    plain += x * x;
    x *= 0x1p-70F;
    shrunk += x * x;
  }

  // Of a row that `Lanes` lanes share. Every lane calls it.
  template <int Lanes>
  ATTNCHECK_DEVICE double factor() const {
    const float sum = sum_across<Lanes>(plain);
    const float small = sum_across<Lanes>(shrunk);
    return sum < kInfinity ? linear::l2norm_factor(sum) : 0x1p-70 / __builtin_sqrtf(small);
  }
};

ATTNCHECK_DEVICE double length_factor(const Matrix& x) {
  Squares squares;
  for (int c = own_channel(); c < x.columns; c += kTokenLanes) squares.add(x(own_token(), c));
  return squares.factor<kTokenLanes>();
}

// to[row][c] = value(from[row][c], c), for the thread's runs of one row.
template <class Value>
ATTNCHECK_DEVICE void map_row(const Matrix& to, const Matrix& from, int row, Value value) {
#pragma unroll 1
  for (int column = run_column(); column < to.columns; column += kTile) {
    Run run = widen(fetch(from, row, column));
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.x[i] = value(run.x[i], column + i);
    store_run(to, row, column, run);
  }
}

ATTNCHECK_DEVICE void store_unit_rows(const Matrix& to, const Matrix& from) {
#pragma unroll 1
  for (int row = first_run_row(); row / kRunRows * kRunRows < from.rows; row += kRunRows) {
    Squares squares;
#pragma unroll 1
    for (int column = run_column(); column < from.columns; column += kTile) {
      const Run run = widen(fetch(from, row, column));
#pragma unroll
      for (const float x : run.x) squares.add(x);
    }
    const double factor = squares.factor<kTile / kRun>();
    map_row(to, from, row, [&](float x, int /*c*/) { return x * factor; });
  }
}

// How many heads of the state share a head of q and k. The first of them does its steps.
ATTNCHECK_DEVICE int64_t key_group(const Params& p) { return p.heads / p.k.shape[2]; }

// G, for a slice of the channels. A gate for each channel is given as it is.
ATTNCHECK_DEVICE void sum_gates(const Given& given, const Chunk& chunk, const Matrix& raw,
                                const Matrix& sums) {
  auto& stage = shared_memory<Stage>();
  const int thread = thread_index();
  if (sums.columns > 1) {
    copy_in(stage, raw);
  } else if (thread < chunk.rows) {
    stage.x[thread][0] = log_gate(given, chunk.head, raw(thread)).value;
  }
  block_barrier();  // The gates are there.
  if (thread < sums.columns) {
    double sum = 0;
#pragma unroll 8
    for (int t = 0; t < chunk.rows; ++t) {
      const float gate = larger(stage.x[t][thread], kLowestGate);
      sum += gate;
      stage.x[t][thread] = static_cast<float>(sum);
    }
  }
  block_barrier();  // So are their sums.
  copy_out(sums, stage);
  block_barrier();  // No warp still reads them.
}

static ATTNCHECK_KERNEL void prepare_kernel(const Problem problem) {
  const Params& p = problem.core;
  const Given& given = problem.given;
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
  const Matrix raw = chunk.tokens(given.raw);
  const Matrix sums = chunk.tokens(p.gate_sums);
  for (int c = 0; c < sums.columns; c += kTile) {
    sum_gates(given, chunk, raw.columns_from(c), sums.columns_from(c));
  }
  const int t = own_token();
  const float beta = chunk.tokens(given.beta)(t);
  fill_token(chunk.tokens(p.beta),
             [&](int /*c*/) { return given.beta_sigmoid ? linear::sigmoid(beta) : beta; });
  if (given.l2norm && chunk.head % key_group(p) == 0) {
    store_unit_rows(chunk.tokens(p.q), chunk.tokens(given.q));
    store_unit_rows(chunk.tokens(p.k), chunk.tokens(given.k));
  }
  if (given.changes_values()) {  // To normalise, one more channel of ones yields the denominator.
    const Matrix v = chunk.tokens(given.v);
    const Matrix changed = chunk.tokens(p.v);
#pragma unroll 1
    for (int row = first_run_row(); row < chunk.rows; row += kRunRows) {
      const float step = given.gate == Gate::kStep ? raw(row) : 1;
      map_row(changed, v, row, [&](float x, int c) { return c < v.columns ? step * x : 1; });
    }
  }
}

// o = numerator / denominator, and the gradients of those two.
static ATTNCHECK_KERNEL void normalize_kernel(const Problem problem) {
  const Chunk chunk = assigned_chunk(problem.core);
  if (chunk.rows == 0) return;
  const int t = own_token();
  const int values = problem.given.o.columns();
  const Matrix sums = chunk.tokens(problem.core.o);
  const Matrix d_o = chunk.tokens(problem.given.o.gradient);
  const float denominator = sums(t, values) + 1e-10F;
  const auto o = [&](int c) { return sums(t, c) / denominator; };
  fill_token(chunk.tokens(problem.given.o), o);
  const float along = token_sum(values, [&](int c) { return d_o(t, c) * o(c); });
  fill_token(chunk.tokens(problem.core.o.gradient),
             [&](int c) { return (c < values ? d_o(t, c) : -along) / denominator; });
}

// dq or dk: the sum over the heads that share it, in order, and then back through l2norm.
ATTNCHECK_DEVICE void finish_key(const Problem& problem, const Chunk& chunk, const Variable& core,
                                 const Variable& given) {
  if (!given.gradient.present()) return;
  const int t = own_token();
  const int64_t group = key_group(problem.core);
  const auto dy = [&](int c) {
    float sum = 0;
    for (int64_t i = 0; i < group && t < chunk.rows; ++i) {
      sum += *core.gradient.address<float>({chunk.batch, chunk.first + t, chunk.head + i}, c);
    }
    return sum;
  };
  if (!problem.given.l2norm) return fill_token(chunk.tokens(given.gradient), dy);
  const Matrix y = chunk.tokens(core);
  const double factor = length_factor(chunk.tokens(given));
  const float along = token_sum(y.columns, [&](int c) { return y(t, c) * dy(c); });
  fill_token(chunk.tokens(given.gradient),
             [&](int c) { return linear::l2norm_gradient(y(t, c), dy(c), along, 1) * factor; });
}

static ATTNCHECK_KERNEL void finish_kernel(const Problem problem) {
  const Params& p = problem.core;
  const Given& given = problem.given;
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
  if (given.changes_keys() && chunk.head % key_group(p) == 0) {
    finish_key(problem, chunk, p.q, given.q);
    finish_key(problem, chunk, p.k, given.k);
  }
  const int t = own_token();
  const float beta_slope =
      given.beta_sigmoid ? linear::sigmoid_slope(chunk.tokens(given.beta)(t)) : 1;
  fill_token(chunk.tokens(given.beta.gradient),
             [&](int /*c*/) { return chunk.tokens(p.beta.gradient)(t) * beta_slope; });

  const float raw = chunk.tokens(given.raw)(t);
  float through_v = 0;
  if (given.changes_values()) {
    const Matrix v = chunk.tokens(given.v);
    const Matrix dv = chunk.tokens(p.v.gradient);
    const float step = given.gate == Gate::kStep ? raw : 1;
    fill_token(chunk.tokens(given.v.gradient), [&](int c) { return step * dv(t, c); });
    through_v = token_sum(v.columns, [&](int c) { return v(t, c) * dv(t, c); });
  }
  if (!given.rate.present()) return;
  const float through_gate =
      chunk.tokens(p.gate_gradient)(t) * log_gate(given, chunk.head, raw).by_raw;
  fill_token(chunk.tokens(given.raw.gradient), [&](int /*c*/) { return through_gate + through_v; });
}

// The gradients of a head's rate and bias, which all tokens share. A warp takes a head.
static ATTNCHECK_KERNEL void parameter_gradients_kernel(const Problem problem) {
  const Params& p = problem.core;
  const Given& given = problem.given;
  const int64_t head = block_index().x;
  double d_rate = 0;
  double d_bias = 0;
  for (int64_t n = 0; n < p.sequences.count; ++n) {
    const linear::Sequence sequence = p.sequences[n];
    for (int64_t t = lane_index(); t < sequence.length; t += kWarpSize) {
      const Row row{sequence.batch, sequence.first + t, head};
      const LogGate gate = log_gate(given, head, given.raw.load(row, 0));
      const double dg = *p.gate_gradient.address<float>(row);
      d_rate += dg * gate.by_rate;
      d_bias += dg * gate.by_raw;
    }
  }
  const auto write = [&](const View& to, double part) {
    const float sum = sum_across<kWarpSize>(static_cast<float>(part));
    if (to.present() && lane_index() == 0) to.store({.head = head}, 0, sum);
  };
  write(given.rate.gradient, d_rate);
  write(given.bias.gradient, d_bias);
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET

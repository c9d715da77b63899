// What the options do to one pair of a query and a key, forward and backward.
//
// No product here may fuse with a sum by chance, since both passes must find the same score.
#pragma once

#include "kernels/softmax/sequence.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::training {

// Tokens count within their sequence.
struct Pair {
  int64_t head;
  int64_t query;
  int64_t key;
};

// The quotient cancels near 0, where the Taylor series to x^9 errs by less than 2^-26.
ATTNCHECK_DEVICE float hyperbolic_tangent(float x) {
  if (__builtin_fabsf(x) < 0.25F) {
    const float square = rounded_product(x, x);
    float series = multiply_add(square, 62.0F / 2835, -17.0F / 315);
    series = multiply_add(square, series, 2.0F / 15);
    series = multiply_add(square, series, -1.0F / 3);
    return multiply_add(rounded_product(square, series), x, x);
  }
  const float e = exponential(-2 * __builtin_fabsf(x));
  return (x < 0 ? e - 1 : 1 - e) / (1 + e);
}

struct Score {
  float value = -kInfinity;  // as it stays for a hidden pair
  float derivative = 1;      // of the softcap
};

ATTNCHECK_DEVICE bool in_window(const Sequence& sequence, Pair pair) {
  return pair.query < sequence.queries.length && pair.key >= sequence.key_begin(pair.query) &&
         pair.key < sequence.mask().key_end(pair.query);
}

// `scaled` is scale q . k. The pair may lie past the end of its sequence.
ATTNCHECK_DEVICE Score score_of(const Sequence& sequence, Pair pair, float scaled) {
  const Options& options = sequence.options;
  const Row row{sequence.index, pair.query, pair.head};
  const int column = static_cast<int>(pair.key);
  if (!in_window(sequence, pair)) return {};
  if (options.mask.present() && *options.mask.address<uint8_t>(row, column) == 0) return {};
  const float bias = options.bias.present() ? options.bias.load(row, column) : 0;
  if (bias == -kInfinity) return {};

  Score score{.value = scaled};
  if (options.softcap > 0) {
    const float tangent = hyperbolic_tangent(score.value / options.softcap);
    score.value = rounded_product(options.softcap, tangent);
    score.derivative = multiply_add(-tangent, tangent, 1);
  }
  if (options.slopes.present()) {
    const float slope = options.slopes.load({pair.head, 0, 0}, 0);
    const auto distance = static_cast<float>(pair.query + sequence.position - pair.key);
    score.value = multiply_add(-slope, __builtin_fabsf(distance), score.value);
  }
  score.value += bias;
  return score;
}

// Output number `counter` of a SplitMix64 generator that starts from `state`.
ATTNCHECK_DEVICE uint64_t split_mix(uint64_t state, uint64_t counter) {
  uint64_t z = state + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// 0 or 1 / (1 - rate). Each coordinate draws the state of the next one's generator, so no tile
// size and no length enters.
ATTNCHECK_DEVICE float dropout_factor(const Sequence& sequence, Pair pair) {
  const Dropout& dropout = sequence.options.dropout;
  if (dropout.threshold == 0) return 1;
  const uint64_t of_head = split_mix(split_mix(dropout.seed, sequence.index), pair.head);
  const uint64_t bits = split_mix(split_mix(of_head, pair.query), pair.key);
  return bits >> 32 < dropout.threshold ? 0 : dropout.boost;
}

// A sink is a first key that has no value. Of the lanes that share a row's sum, one counts it.
ATTNCHECK_DEVICE void add_sink(OnlineSoftmax& softmax, const Options& options, int64_t head,
                               bool counts) {
  if (!options.sinks.present()) return;
  const float sink = options.sinks.load({head, 0, 0}, 0);
  softmax.raise_max(sink);
  if (counts) softmax.sum += softmax.weight(sink);
}

// All 0 for a hidden pair.
struct PairGradient {
  float weight = 0;    // P after dropout, for dV
  float d_score = 0;   // for dbias
  float d_scaled = 0;  // before the softcap, for dQ and dK
};

// dS = P (dropout(dP) - delta), where `dp` is dO . v and `statistics` are the sequence's.
template <Underflow U = Underflow::kGradual>
ATTNCHECK_DEVICE PairGradient gradient_of(const Sequence& sequence, Pair pair,
                                          const RowStatistics* statistics, float scaled, float dp) {
  const Score score = score_of(sequence, pair, scaled);
  if (score.value == -kInfinity) return {};
  const RowStatistics& row = statistics[pair.head * sequence.queries.length + pair.query];
  const float probability = row.probability<U>(score.value);
  const float kept = dropout_factor(sequence, pair);
  const float d_score = rounded_product(probability, multiply_add(kept, dp, -row.delta));
  return {.weight = probability * kept, .d_score = d_score, .d_scaled = d_score * score.derivative};
}

// The sequences, or heads, whose dS adds to one index of dbias, which has `size` of their `count`.
struct Sharers {
  int64_t begin;
  int64_t end;
};

ATTNCHECK_DEVICE Sharers sharers(int64_t index, int64_t size, int64_t count) {
  return size == count ? Sharers{index, index + 1} : Sharers{0, count};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::training

// Numbers that carry, beside their value, how far a kernel's rounding can move them, and lines of
// such numbers that are about to be summed. docs/error-model.md derives the terms.
#pragma once

#include "reference/softmax/tiling/input_matrix.hpp"

namespace attncheck::softmax {

struct Scalar {
  double value = 0;
  double variance = 0;
  double bias = 0;
};

// Neighbours in a line.
struct Uncertain {
  Pack value{};
  Pack variance{};
  Pack bias{};
};

inline double reach(const Scalar& x) { return x.bias + kReach * std::sqrt(x.variance); }
inline Pack reach(const Uncertain& x) { return x.bias + kReach * sqrt(x.variance); }

inline Uncertain spread(const Scalar& x) {
  return {splat(x.value), splat(x.variance), splat(x.bias)};
}

inline Scalar first_of(const Uncertain& x) { return {x.value[0], x.variance[0], x.bias[0]}; }

// x in the lanes where the condition holds, and 0 ± 0 in the others.
template <class Condition>
Uncertain where(Condition holds, const Uncertain& x) {
  return {holds ? x.value : 0, holds ? x.variance : 0, holds ? x.bias : 0};
}

// Of two numbers whose errors are independent. `most` is |b| plus its reach.
inline Uncertain product(const Uncertain& a, const Uncertain& b, Pack most) {
  return {.value = a.value * b.value,
          .variance = a.variance * square(most) + b.variance * square(a.value),
          .bias = a.bias * most + b.bias * abs(a.value)};
}

// A view of one line, pack by pack.
struct Line {
  Pack* value;
  Pack* variance;
  Pack* bias;

  Uncertain operator[](int64_t j) const { return {value[j], variance[j], bias[j]}; }
  void set(int64_t j, const Uncertain& x) const {
    value[j] = x.value;
    variance[j] = x.variance;
    bias[j] = x.bias;
  }
  // Sets each pack to make(j). Without `bounds` the errors are left as they are, so that the
  // compiler drops their formulas.
  template <class Make>
  void fill(int64_t packs, bool bounds, Make make) const {
    if (bounds) {
      for (int64_t j = 0; j < packs; ++j) set(j, make(j));
    } else {
      for (int64_t j = 0; j < packs; ++j) value[j] = make(j).value;
    }
  }
};

struct Lines {
  Lines() = default;
  Lines(int64_t count, int64_t length)
      : value(count, length), variance(count, length), bias(count, length) {}

  Line operator[](int64_t i) { return {value[i], variance[i], bias[i]}; }
  [[nodiscard]] Scalar at(int64_t i, int64_t column) const {
    return {value.row(i)[column], variance.row(i)[column], bias.row(i)[column]};
  }
  void set(int64_t i, int64_t column, const Scalar& x) {
    value.row(i)[column] = x.value;
    variance.row(i)[column] = x.variance;
    bias.row(i)[column] = x.bias;
  }

  Grid value;
  Grid variance;
  Grid bias;
};

}  // namespace attncheck::softmax

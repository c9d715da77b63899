// As many doubles as the target's widest register holds: the number type on which the driver calls
// the error terms. It is the compiler's own vector, since Eigen 3.4 compares and selects one lane
// at a time, and so takes six times as long over a term.
#pragma once

#include <Eigen/Core>
#include <numbers>

#include "reference/softmax/bounds/uncertain.hpp"

namespace attncheck::softmax {

// Eigen aligns its data to the widest register of the instruction set that is compiled for.
inline constexpr int kPackBytes = EIGEN_MAX_ALIGN_BYTES;
inline constexpr int kLanes = kPackBytes / sizeof(double);

using Pack [[gnu::vector_size(kPackBytes)]] = double;
using FloatPack [[gnu::vector_size(kPackBytes)]] = float;
using Packed = Uncertain<Pack>;  // neighbours in a line

template <>
struct BitsOf<Pack> {
  using Type [[gnu::vector_size(kPackBytes)]] = uint64_t;
};

using Lanes = Eigen::Array<double, kLanes, 1>;
inline Lanes lanes_of(Pack x) { return Lanes::Map(reinterpret_cast<const double*>(&x)); }
inline double sum_of(Pack x) {
  double sum = x[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}
inline double max_of(Pack x) { return lanes_of(x).maxCoeff(); }
inline double min_of(Pack x) { return lanes_of(x).minCoeff(); }

// The loop becomes one instruction. Without `simdlen`, GCC splits it for processors on which it
// prefers narrower registers. Eigen's root is no substitute: on some targets it is approximate.
template <>
inline Pack sqrt(Pack x) {
  Pack root{};
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = std::sqrt(x[lane]);
  return root;
}

inline constexpr double kLn2High = 0x1.62e42fefp-1;  // short, so that n times it is exact
inline constexpr double kLn2Low = 0x1.473de6af278edp-34;

// exp(x) = power · (1 + rest), for |x| < 700. Eigen's exp takes twice as long, and its tanh
// works on one lane at a time.
struct Exponential {
  Pack power;
  Pack rest;
};

inline Exponential split_exp(Pack x) {
  // Adding it leaves n = round(x / ln 2), plus the exponent's bias, in the lowest bits.
  constexpr double kShift = 0x1.8p52 + 1023;
  const Pack shifted = x * std::numbers::log2e + kShift;
  const Pack n = shifted - kShift;
  const Pack r = x - n * kLn2High - n * kLn2Low;
  // Taylor's series: with |r| ≤ ln 2 / 2, the first term left out is below 2^-57.
  const Pack r2 = r * r;
  Pack even = splat<Pack>(1.0 / 479001600);
  Pack odd = splat<Pack>(1.0 / 6227020800);
  for (const double factorial : {3628800, 40320, 720, 24, 2}) even = even * r2 + 1 / factorial;
  for (const double factorial : {39916800, 362880, 5040, 120, 6}) odd = odd * r2 + 1 / factorial;
  return {.power = std::bit_cast<Pack>(bits_of(shifted) << 52), .rest = r + r2 * (even + r * odd)};
}

// For |x| < 700.
template <>
inline Pack exp(Pack x) {
  const auto [power, rest] = split_exp(x);
  return power + power * rest;
}

template <>
inline Pack tanh(Pack x) {
  const auto [power, rest] = split_exp(2 * min(abs(x), 20));
  const Pack grown = (power - 1) + power * rest;  // exp(2 |x|) − 1
  const Pack size = grown / (grown + 2);
  return x < 0 ? -size : size;
}

}  // namespace attncheck::softmax

// As many doubles as the target's widest register holds, and their functions without libm.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "reference/roundoff.hpp"

namespace attncheck::simd {

// Eigen aligns its data to the widest register of the instruction set that is compiled for.
inline constexpr int kPackBytes = EIGEN_MAX_ALIGN_BYTES;
inline constexpr int kLanes = kPackBytes / sizeof(double);

// Operators work lane by lane, and so does `a < b ? x : y`.
using Pack [[gnu::vector_size(kPackBytes)]] = double;
using FloatPack [[gnu::vector_size(kPackBytes)]] = float;
using Bits [[gnu::vector_size(kPackBytes)]] = uint64_t;
using Counts [[gnu::vector_size(kPackBytes / 2)]] = int32_t;

inline constexpr double kInfinity = INFINITY;

inline Pack splat(double x) { return x - Pack{}; }
inline Bits bits_of(Pack x) { return reinterpret_cast<Bits>(x); }
inline Pack from_bits(Bits x) { return reinterpret_cast<Pack>(x); }

// As in std, max and min give `a` when either is NaN.
inline Pack max(Pack a, Pack b) { return a < b ? b : a; }
inline Pack min(Pack a, Pack b) { return b < a ? b : a; }

// The loop becomes one instruction. Without `simdlen`, GCC splits it for processors on which it
// prefers narrower registers. Eigen's root is no substitute: on some targets it is approximate.
inline Pack sqrt(Pack x) {
  Pack root{};
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = std::sqrt(x[lane]);
  return root;
}

inline Pack to_pack(Counts x) { return __builtin_convertvector(x, Pack); }
// The lower half of each lane.
inline Counts to_counts(Bits x) { return __builtin_convertvector(x, Counts); }

using attncheck::square;
inline Pack square(Pack x) { return x * x; }
inline Pack max(Pack a, double b) { return max(a, splat(b)); }
inline Pack min(Pack a, double b) { return min(a, splat(b)); }
inline Pack abs(Pack x) { return from_bits(bits_of(x) & (~uint64_t{0} >> 1)); }
// The power of two at or below |x|.
inline Pack binade(Pack x) { return from_bits(bits_of(x) & (uint64_t{0x7ff} << 52)); }

inline bool all_zero(Pack x) {
  uint64_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= bits_of(abs(x))[lane];
  return any == 0;
}

inline double sum_of(Pack x) {
  double sum = x[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

inline double max_of(Pack x) {
  double most = x[0];
  for (int lane = 1; lane < kLanes; ++lane) most = most < x[lane] ? x[lane] : most;
  return most;
}

inline constexpr double kLn2High = 0x1.62e42fefp-1;  // short, so that n times it is exact
inline constexpr double kLn2Low = 0x1.473de6af278edp-34;

// exp(x) = power · (1 + rest), for |x| < 700.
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
  Pack even = splat(1.0 / 479001600);
  Pack odd = splat(1.0 / 6227020800);
  for (const double factorial : {3628800, 40320, 720, 24, 2}) even = even * r2 + 1 / factorial;
  for (const double factorial : {39916800, 362880, 5040, 120, 6}) odd = odd * r2 + 1 / factorial;
  return {.power = from_bits(bits_of(shifted) << 52), .rest = r + r2 * (even + r * odd)};
}

// For |x| < 700.
inline Pack exp(Pack x) {
  const auto [power, rest] = split_exp(x);
  return power + power * rest;
}

inline Pack tanh(Pack x) {
  const auto [power, rest] = split_exp(2 * min(abs(x), 20));
  const Pack grown = (power - 1) + power * rest;  // exp(2 |x|) − 1
  const Pack size = grown / (grown + 2);
  return x < 0 ? -size : size;
}

}  // namespace attncheck::simd

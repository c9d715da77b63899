// As many doubles as the target's widest register holds, and their functions without libm.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>
#ifdef __AVX__
#include <immintrin.h>
#endif

#include "reference/roundoff.hpp"

namespace attncheck::simd {

#if defined(__AVX512F__)
inline constexpr int kPackBytes = 64;
#elif defined(__AVX__)
inline constexpr int kPackBytes = 32;
#else
inline constexpr int kPackBytes = 16;
#endif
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
#if defined(__AVX512F__)
// The forms without a mask make GCC 12 warn of an uninitialised value (its bug 105593).
inline Pack max(Pack a, Pack b) { return _mm512_maskz_max_pd(0xff, b, a); }
inline Pack min(Pack a, Pack b) { return _mm512_maskz_min_pd(0xff, b, a); }
inline Pack sqrt(Pack x) { return _mm512_maskz_sqrt_pd(0xff, x); }
inline Pack to_pack(Counts x) { return _mm512_maskz_cvtepi32_pd(0xff, __m256i(x)); }
#elif defined(__AVX__)
inline Pack max(Pack a, Pack b) { return _mm256_max_pd(b, a); }
inline Pack min(Pack a, Pack b) { return _mm256_min_pd(b, a); }
inline Pack sqrt(Pack x) { return _mm256_sqrt_pd(x); }
inline Pack to_pack(Counts x) { return _mm256_cvtepi32_pd(__m128i(x)); }
#else
inline Pack max(Pack a, Pack b) { return a < b ? b : a; }
inline Pack min(Pack a, Pack b) { return b < a ? b : a; }
inline Pack sqrt(Pack x) { return Pack{std::sqrt(x[0]), std::sqrt(x[1])}; }
inline Pack to_pack(Counts x) { return __builtin_convertvector(x, Pack); }
#endif

// The lower half of each lane.
inline Counts to_counts(Bits x) { return __builtin_convertvector(x, Counts); }

// For a normal x, at least factor · √x and at most 2^-12 more. The exact root of 8 lanes takes as
// long as 40 products.
inline Pack rough_sqrt(Pack x, double factor = 1) {
#ifdef __AVX512F__
  return (1 + 0x1.1p-14) * factor * x *
         _mm512_maskz_rsqrt14_pd(0xff, min(max(x, splat(DBL_MIN)), splat(DBL_MAX)));
#else
  return factor * sqrt(x);
#endif
}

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
#ifdef __AVX512F__
  // x = n ln 2 + r, with n in sixteenths. Two registers hold 2^(0/16) to 2^(15/16).
  constexpr double kShift = 0x1.8p48;  // leaves 16 n in the lowest bits
  constexpr Pack kLow{0x1.0000000000000p+0, 0x1.0b5586cf9890fp+0, 0x1.172b83c7d517bp+0,
                      0x1.2387a6e756238p+0, 0x1.306fe0a31b715p+0, 0x1.3dea64c123422p+0,
                      0x1.4bfdad5362a27p+0, 0x1.5ab07dd485429p+0};
  constexpr Pack kHigh{0x1.6a09e667f3bcdp+0, 0x1.7a11473eb0187p+0, 0x1.8ace5422aa0dbp+0,
                       0x1.9c49182a3f090p+0, 0x1.ae89f995ad3adp+0, 0x1.c199bdd85529cp+0,
                       0x1.d5818dcfba487p+0, 0x1.ea4afa2a490dap+0};
  const Pack shifted = x * std::numbers::log2e + kShift;
  const Pack n = shifted - kShift;
  const Pack r = x - n * kLn2High - n * kLn2Low;
  const Pack root = _mm512_permutex2var_pd(kLow, __m512i(shifted), kHigh);
  // With |r| ≤ ln 2 / 32, the first term left out is below 2^-59.
  const Pack r2 = r * r;
  const Pack even = 0.5 + r2 * (1.0 / 24 + r2 * (1.0 / 720));
  const Pack odd = 1.0 / 6 + r2 * (1.0 / 120 + r2 * (1.0 / 5040));
  return _mm512_maskz_scalef_pd(0xff, root + root * (r + r2 * (even + r * odd)), n);
#else
  const auto [power, rest] = split_exp(x);
  return power + power * rest;
#endif
}

inline Pack tanh(Pack x) {
  const auto [power, rest] = split_exp(2 * min(abs(x), 20));
  const Pack grown = (power - 1) + power * rest;  // exp(2 |x|) − 1
  const Pack size = grown / (grown + 2);
  return x < 0 ? -size : size;
}

}  // namespace attncheck::simd

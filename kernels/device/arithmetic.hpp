// Small integer helpers and warp reductions, built on the primitives.
#pragma once

#include <cstdint>

#include "kernels/device/primitives.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

inline constexpr float kInfinity = __builtin_huge_valf();

template <class T>
ATTNCHECK_ANYWHERE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ATTNCHECK_ANYWHERE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

ATTNCHECK_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ATTNCHECK_ANYWHERE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// How many of the `size` indices from `first` on lie below `end`.
ATTNCHECK_ANYWHERE int count_below(int64_t end, int64_t first, int size) {
  return static_cast<int>(larger<int64_t>(0, smaller<int64_t>(size, end - first)));
}

enum class Underflow { kGradual, kFlushed };

template <Underflow U = Underflow::kGradual>
ATTNCHECK_DEVICE float exponential(float x) {
  x *= 1.44269504088896341F;
  return U == Underflow::kGradual ? power_of_two(x) : flushed_power_of_two(x);
}

// Over each run of `Lanes` neighbouring lanes, all of which get the same bits.
template <int Lanes>
ATTNCHECK_DEVICE float sum_across(float x) {
#pragma unroll
  for (int mask = 1; mask < Lanes; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

template <int Lanes>
ATTNCHECK_DEVICE float max_across(float x) {
#pragma unroll
  for (int mask = 1; mask < Lanes; mask *= 2) x = larger(x, shuffle_xor(x, mask));
  return x;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

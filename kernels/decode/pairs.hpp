// The decoding kernels' arithmetic, on two values at a time, in fp32 or in fp16. What asks the
// hardware has a PTX body and a host body, as in device/primitives.hpp.
#pragma once

#include "kernels/device/primitives.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

ATTNCHECK_DEVICE float hyperbolic_tangent(float x) {
#ifdef __CUDACC__
  return tanhf(x);
#else
  return __builtin_tanhf(x);
#endif
}

// One of the two 16-bit elements of a word.
template <class T>
ATTNCHECK_DEVICE float element_of_word(uint32_t word, int which) {
  return to_float(T{static_cast<uint16_t>(word >> (16 * which))});
}

struct alignas(8) FloatPair {
  using Weight = float;  // one factor for both values

  float x[2];

  ATTNCHECK_DEVICE static FloatPair of(float low, float high) { return {{low, high}}; }
  ATTNCHECK_DEVICE static Weight weight(float w) { return w; }
  ATTNCHECK_DEVICE float operator[](int which) const { return x[which]; }

  ATTNCHECK_DEVICE void add_product(FloatPair a, FloatPair b) {
    x[0] = multiply_add(a[0], b[0], x[0]);
    x[1] = multiply_add(a[1], b[1], x[1]);
  }
  ATTNCHECK_DEVICE void add_product(Weight w, FloatPair b) { add_product(of(w, w), b); }
};

struct HalfPair {
  using Weight = HalfPair;

  uint32_t bits;

  ATTNCHECK_DEVICE static HalfPair of(float low, float high) {
    return {round_to_pair<Half>(low, high)};
  }
  ATTNCHECK_DEVICE static Weight weight(float w) { return of(w, w); }
  ATTNCHECK_DEVICE float operator[](int which) const { return element_of_word<Half>(bits, which); }

  // Fused: each half is rounded once.
  ATTNCHECK_DEVICE void add_product(HalfPair a, HalfPair b) {
#ifdef __CUDACC__
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(bits) : "r"(a.bits), "r"(b.bits));
#else
    // The product is exact in fp32. The sum is cut to fp32, with its last bit set where that loses
    // anything, so that no false tie reaches the rounding to fp16.
    const auto sum = [&](int i) {
      constexpr uint64_t kLost = (uint64_t{1} << 29) - 1;
      const auto wide = __builtin_bit_cast(uint64_t, double{a[i] * b[i]} + (*this)[i]);
      const uint64_t odd = (wide | ((wide & kLost) + kLost)) & ~kLost;
      return static_cast<float>(__builtin_bit_cast(double, odd));
    };
    *this = of(sum(0), sum(1));
#endif
  }
};

}  // namespace decode
}  // namespace attncheck::inline ATTNCHECK_TARGET

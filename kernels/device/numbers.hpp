// The kernels' 16-bit floating-point types, and their conversions in portable integer code.
#pragma once

#include <cstdint>

namespace attncheck {

struct Half {  // 1 sign, 5 exponent and 10 fraction bits
  uint16_t bits;
};

struct Bfloat16 {  // 1 sign, 8 exponent and 7 fraction bits
  uint16_t bits;
};

namespace host {

inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline float widen(Bfloat16 x) { return float_of(uint32_t{x.bits} << 16); }

// Selects with masks, so that loops over it vectorise.
inline float widen(Half x) {
  const int32_t magnitude = x.bits & 0x7fff;
  const uint32_t is_subnormal = magnitude < 0x0400 ? ~0U : 0U;
  const uint32_t is_special = magnitude >= 0x7c00 ? ~0U : 0U;
  const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  const uint32_t normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_special & 0x7f800000);
  const uint32_t sign = (x.bits & 0x8000U) << 16;
  return float_of(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

// bits / 2^shift, to nearest with ties to even.
inline uint32_t shift_to_nearest_even(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

inline constexpr uint16_t kNan16 = 0x7fff;  // What `cvt` gives for a NaN, in both types.

inline Bfloat16 round_to_bfloat16(float x) {
  if (__builtin_isnan(x)) return {kNan16};
  return {static_cast<uint16_t>(shift_to_nearest_even(bits_of(x), 16))};
}

inline Half round_to_half(float x) {
  if (__builtin_isnan(x)) return {kNan16};
  const float magnitude = __builtin_fabsf(x);
  uint32_t bits = 0x7c00;
  if (magnitude < 0x1p-14F) {
    // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the addition rounds.
    bits = bits_of(magnitude + 0.5F) - bits_of(0.5F);
  } else if (magnitude < 65520.0F) {
    bits = shift_to_nearest_even(bits_of(magnitude) - ((127 - 15) << 23), 13);
  }
  return {static_cast<uint16_t>(bits | ((bits_of(x) >> 16) & 0x8000))};
}

}  // namespace host
}  // namespace attncheck

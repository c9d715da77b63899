// K or V in any of the cache formats: how a call describes it, and the value of one element.
#pragma once

#include <cstring>

#include "kernels/device/rowwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

enum class Encoding { kPlain, kFp8, kQ8, kQ4 };

// A quantised block is an fp16 step, and then 32 multiples of it.
inline constexpr int kBlockValues = 32;
inline constexpr int kQ8Bytes = 2 + 32;
inline constexpr int kQ4Bytes = 2 + 16;

// e4m3 is fp16 with a shorter exponent, whose bias is less by 8. It has one NaN and no infinity.
ATTNCHECK_DEVICE float widen_fp8(int byte) {
  const int sign = (byte & 0x80) << 8;
  const int magnitude = byte & 0x7f;
  const int bits = magnitude == 0x7f ? 0x7fff : sign | magnitude << 7;
  return 256 * to_float(Half{static_cast<uint16_t>(bits)});
}

struct Cache {
  View view;  // of bytes, unless the encoding is plain
  Encoding encoding;
  int width;          // values in a row
  float scale;        // of fp8
  bool aligned;       // plain, in contiguous rows that begin and end 16-byte aligned
  int chunk_columns;  // in 16 bytes of shared memory, where all but 16-bit elements become fp32
  int64_t step[4];    // the strides in bytes if it is aligned, and else 0

  ATTNCHECK_DEVICE const char* aligned_address(Row row, int column) const {
    return static_cast<const char*>(view.data) + row.batch * step[0] + row.token * step[1] +
           row.head * step[2] + column * static_cast<int>(step[3]);
  }

  ATTNCHECK_ANYWHERE bool is_16_bit() const {
    return view.element == Element::kHalf || view.element == Element::kBfloat16;
  }

  // The pairs of values in a row, up to the end of the last 8.
  ATTNCHECK_ANYWHERE int padded_pairs() const { return (width + 7) / 8 * 4; }

  ATTNCHECK_DEVICE float load(Row row, int column) const {
    if (encoding == Encoding::kPlain) return view.load(row, column);
    const auto byte = [&](int index) -> int { return *view.address<uint8_t>(row, index); };
    if (encoding == Encoding::kFp8) return rounded_product(scale, widen_fp8(byte(column)));

    const int block = column / kBlockValues * (encoding == Encoding::kQ8 ? kQ8Bytes : kQ4Bytes);
    const int i = column % kBlockValues;
    const float step = to_float(Half{static_cast<uint16_t>(byte(block) | byte(block + 1) << 8)});
    if (encoding == Encoding::kQ8) return step * static_cast<int8_t>(byte(block + 2 + i));
    // The low nibbles hold the first 16 values.
    const int nibble = byte(block + 2 + i % 16) >> (i / 16 * 4) & 15;
    return step * (nibble - 8);
  }
};

inline Encoding encoding_of(const attncheck_call* call, const char* name) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    const attncheck_tensor& tensor = call->tensors[i];
    if (std::strcmp(tensor.name, name) != 0) continue;
    if (std::strcmp(tensor.dtype, "fp8") == 0) return Encoding::kFp8;
    if (std::strcmp(tensor.dtype, "q8_0") == 0) return Encoding::kQ8;
    if (std::strcmp(tensor.dtype, "q4_0") == 0) return Encoding::kQ4;
  }
  return Encoding::kPlain;
}

inline Cache find_cache(const attncheck_call* call, const char* name, int width, float scale) {
  const View view = find_view(call, name);
  Cache cache{
      .view = view,
      .encoding = encoding_of(call, name),
      .width = width,
      .scale = scale,
      .aligned = is_packed<Half>(view) || is_packed<Bfloat16>(view) || is_packed<float>(view)};
  const int bytes = cache.is_16_bit() ? 2 : 4;
  cache.chunk_columns = 16 / bytes;
  for (int axis = 0; cache.aligned && axis < 4; ++axis)
    cache.step[axis] = view.stride[axis] * bytes;
  return cache;
}

}  // namespace decode
}  // namespace attncheck::inline ATTNCHECK_TARGET

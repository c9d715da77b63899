// The mask and the online softmax, on the two rows of which a thread holds a share.
#pragma once

#include "kernels/hopper/wgmma.hpp"
#include "kernels/softmax/problem.hpp"

namespace attncheck::hopper {

using Scores = Sums<kTileRows>;

// scale = sign x size. The sign goes into Q, which is exact, so that the largest product has the
// largest score. The size is never 0, so that a hidden key's -inf stays -inf.
struct Scale {
  uint32_t keep, flip;
  float size;
  float to_exponent;  // size log2(e)

  ATTNCHECK_DEVICE uint32_t with_sign(uint32_t pair) const { return (pair & keep) ^ flip; }
};

inline Scale split_scale(float scale) {
  const float size = scale == 0 ? 1 : __builtin_fabsf(scale);
  return {.keep = scale == 0 ? 0 : ~0U,
          .flip = scale < 0 ? 0x80008000U : 0,
          .size = size,
          .to_exponent = static_cast<float>(size * 1.4426950408889634)};
}

// `query` is the thread's first row.
ATTNCHECK_DEVICE void hide_keys(Scores& s, const Mask& mask, int query, int first_key) {
  const auto seen = [&](int row) {
    return static_cast<int>(mask.key_end(row)) - first_key - 2 * (lane_index() % 4);
  };
  const int end[] = {seen(query), seen(query + 8)};
#pragma unroll
  for (int i = 0; i < Scores::kCount; ++i) {
    if (Scores::column_of(i) >= end[Scores::half_of(i)]) s.x[i] = -kInfinity;
  }
}

struct Softmax {
  float max[2] = {-kInfinity, -kInfinity};  // of the products, before the scale
  float sum[2] = {};                        // of this thread's weights
  float correction[2] = {};                 // by which the last tile shrank all earlier weights

  // Turns a tile's products into weights. The maximum is subtracted before the scale is applied:
  // one fused step would leave the rounding of max x scale, which is 4096 for a score of 1e11.
  ATTNCHECK_DEVICE void weigh(Scores& s, const Scale& scale) {
    float top[2] = {max[0], max[1]};
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      top[Scores::half_of(i)] = fmaxf(top[Scores::half_of(i)], s.x[i]);
    }
    float shift[2] = {};
    const auto weight = [&](float product, int half) {
      return flushed_power_of_two((product - shift[half]) * scale.to_exponent);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = max_across<4>(top[half]);
      shift[half] = top[half] == -kInfinity ? 0 : top[half];  // or else inf - inf
      correction[half] = weight(max[half], half);
      max[half] = top[half];
      sum[half] = rounded_product(sum[half], correction[half]);
    }
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      s.x[i] = weight(s.x[i], Scores::half_of(i));
      sum[Scores::half_of(i)] += s.x[i];
    }
    s.pin();
  }
};

}  // namespace attncheck::hopper

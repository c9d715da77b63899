// y = x / max(|x|, 1e-12) for each group of a row's channels, and the gradient through that.
#pragma once

#include <cmath>

#include "kernels/cosine/terms.hpp"
#include "kernels/device/rowwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::cosine {

inline constexpr float kLeastNorm = 1e-12F;
// Brings the squares of any 128 floats into range, exactly. Squares that underflow need no such
// help: their sum is far below that of the least norm.
inline constexpr float kShrink = 0x1p-70F;

// A thread's share of a group: every kRowLanes-th column from `begin` on.
struct Group {
  Row row;
  int begin;
  int end;
  float shrink;
  float norm;  // of shrink x

  ATTNCHECK_DEVICE float unit(const View& x, int column) const {
    return x.load(row, column) * shrink / larger(norm, kLeastNorm);
  }
};

// For a rowwise kernel over all groups of all rows. Threads past the last get no columns.
ATTNCHECK_DEVICE Group assigned_group(const View& x, int groups) {
  const int64_t index = assigned_row();
  const int width = x.columns() / groups;
  const int first = static_cast<int>(index % groups) * width;
  const Row row = x.row(index / groups);
  const int begin = first + assigned_column();
  const int end = index < x.rows() * groups ? first + width : 0;
  const auto sum_of_squares = [&](float factor) {
    float sum = 0;
    for (int c = begin; c < end; c += kRowLanes) {
      const float element = x.load(row, c) * factor;
      sum = multiply_add(element, element, sum);
    }
    return sum_across<kRowLanes>(sum);
  };
  const float plain = sum_of_squares(1);
  const float shrunk = sum_of_squares(kShrink);
  const bool overflows = plain == kInfinity;
  return {.row = row,
          .begin = begin,
          .end = end,
          .shrink = overflows ? kShrink : 1,
          .norm = std::sqrt(overflows ? shrunk : plain)};
}

struct NormaliseParams {
  View x;
  Split y;
  int groups;
};

template <class P>
ATTNCHECK_KERNEL void normalise_kernel(const NormaliseParams p) {
  const Group group = assigned_group(p.x, p.groups);
  for (int c = group.begin; c < group.end; c += kRowLanes) {
    p.y.store<P>(group.row, c, group.unit(p.x, c));
  }
}

template <class P>
void normalise(Queue& queue, const NormaliseParams& p) {
  launch_rowwise(queue, normalise_kernel<P>, p.x.rows() * p.groups, p);
}

struct UnitGradientParams {
  View x;
  View dy;  // fp32
  View dx;
  int groups;
};

// dx = (dy - y (y . dy)) / |x|. A vector below the least norm has no direction to turn and gets 0:
// 1e12 dy would be infinite in fp16.
static ATTNCHECK_KERNEL void unit_gradient_kernel(const UnitGradientParams p) {
  const Group group = assigned_group(p.x, p.groups);
  const float* dy = p.dy.address<float>(group.row);
  float along = 0;
  for (int c = group.begin; c < group.end; c += kRowLanes) {
    along = multiply_add(group.unit(p.x, c), dy[c], along);
  }
  along = sum_across<kRowLanes>(along);
  for (int c = group.begin; c < group.end; c += kRowLanes) {
    const float across = multiply_add(-group.unit(p.x, c), along, dy[c]);
    p.dx.store(group.row, c, group.norm < kLeastNorm ? 0 : across / group.norm * group.shrink);
  }
}

inline void finish_gradient(Queue& queue, const UnitGradientParams& p) {
  launch_rowwise(queue, unit_gradient_kernel, p.dx.rows() * p.groups, p);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::cosine

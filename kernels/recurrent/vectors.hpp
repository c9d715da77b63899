// The fp32 vectors that the recurrence reads and writes, one for each head of each token.
#pragma once

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

inline constexpr int kStrip = 4;

// Neighbouring elements, which one instruction loads.
struct alignas(kStrip * sizeof(float)) Strip {
  float x[kStrip];

  ATTNCHECK_DEVICE float sum() const { return (x[0] + x[1]) + (x[2] + x[3]); }
};

ATTNCHECK_DEVICE Strip spread(float x) { return {x, x, x, x}; }

// The recurrence spells out its roundings, so that the backward pass recomputes the same states.
ATTNCHECK_DEVICE Strip product(const Strip& a, const Strip& b) {
  return {rounded_product(a.x[0], b.x[0]), rounded_product(a.x[1], b.x[1]),
          rounded_product(a.x[2], b.x[2]), rounded_product(a.x[3], b.x[3])};
}

ATTNCHECK_DEVICE void add_product(Strip& sum, const Strip& a, const Strip& b) {
  sum = {multiply_add(a.x[0], b.x[0], sum.x[0]), multiply_add(a.x[1], b.x[1], sum.x[1]),
         multiply_add(a.x[2], b.x[2], sum.x[2]), multiply_add(a.x[3], b.x[3], sum.x[3])};
}

// Padded to whole strips.
struct Vector {
  Strip* strips;
  int size;

  ATTNCHECK_DEVICE float& operator[](unsigned i) const { return strips[i / kStrip].x[i % kStrip]; }

  // Element i becomes value(i), and the padding 0.
  template <class Value>
  ATTNCHECK_DEVICE void set(const Value& value) const {
#pragma unroll 1
    for (int i = 0; i < size || i % kStrip != 0; ++i) (*this)[i] = i < size ? value(i) : 0.0F;
  }

  ATTNCHECK_DEVICE void scale(float factor) const {
    set([&](int i) { return (*this)[i] * factor; });
  }

  // The row may be shorter than the vector.
  ATTNCHECK_DEVICE void load(const View& from, Row row) const {
    set([&](int i) { return i < from.columns() ? from.load(row, i) : 0.0F; });
  }

  // An absent tensor has no columns.
  ATTNCHECK_DEVICE void store(const View& to, Row row) const {
#pragma unroll 1
    for (int i = 0; i < to.columns(); ++i) to.store(row, i, (*this)[i]);
  }
};

// term(0) + ... + term(count - 1)
template <class Term>
ATTNCHECK_DEVICE float sum_of(int count, const Term& term) {
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += term(i);
  return sum;
}

ATTNCHECK_DEVICE float dot(const Vector& a, const Vector& b) {
  return sum_of(a.size, [&](int i) { return a[i] * b[i]; });
}

// Vectors of one size in the workspace, counted in [b, t, h] order. Absent ones have the size 0.
struct Vectors {
  Strip* data = nullptr;
  int size = 0;
  int strips = 0;

  ATTNCHECK_ANYWHERE bool present() const { return size > 0; }
  ATTNCHECK_DEVICE Vector operator[](int64_t n) const { return {data + n * strips, size}; }
};

inline Vectors take_vectors(Arena& arena, int64_t count, int size) {
  const auto strips = static_cast<int>(ceil_div(size, kStrip));
  return {.data = arena.take<Strip>(count * strips), .size = size, .strips = strips};
}

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET

// What the error terms need to know of Q, K, V or dO, for one KV head.
#pragma once

#include "reference/softmax/bounds/uncertain.hpp"

namespace attncheck::softmax {

// How an input's elements enter a product.
struct Form {
  enum Kind { value, size, squared_size };

  Kind kind = value;
  double floor = 0;  // the least size of what is not 0

  template <class T>
  ATTNCHECK_HOST_DEVICE T operator()(T x) const {
    if (kind == value) return x;
    const T magnitude = x != 0 ? max(abs(x), floor) : 0;
    return kind == size ? magnitude : square(magnitude);
  }
};

// An element's size is |value|, or where a cast can underflow, at least the smallest normal number.
struct InputFacts {
  double floor = 0;          // of sizes
  double cast_variance = 0;  // relative
  double int8_variance = 0;  // absolute, of each element; see describe_int8
  bool rescaled = false;
  double alike = 0;    // where rescaled: the share of neighbouring channels with the same digits
  double largest = 0;  // size
  bool overflows = false;

  [[nodiscard]] ATTNCHECK_HOST_DEVICE Form form(Form::Kind kind) const { return {kind, floor}; }
};

}  // namespace attncheck::softmax

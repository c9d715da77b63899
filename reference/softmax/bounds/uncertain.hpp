// Numbers that carry, beside their value, how far a kernel's rounding can move them.
//
// The headers of this folder hold the terms of docs/error-model.md, a file for each of its
// sections. The terms are pure functions. Their number type T is double, in host or device code, or
// a vector of doubles on which operators and `a < b ? x : y` work lane by lane. Device code needs
// nvcc's --expt-relaxed-constexpr.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "reference/host_device.hpp"
#include "reference/profile.hpp"
#include "reference/roundoff.hpp"

namespace attncheck::softmax {

inline constexpr double kInfinity = INFINITY;
inline constexpr double kEpsilon = kFp32.u();
inline constexpr double kFp32Max = kFp32.max;
inline constexpr double kFlush = kFp32.min_normal;  // a product below it may become 0

// A vector type specialises these four.
template <class T>
struct BitsOf {
  using Type = uint64_t;
};
template <class T>
ATTNCHECK_HOST_DEVICE T sqrt(T x) {
  return std::sqrt(x);
}
template <class T>
ATTNCHECK_HOST_DEVICE T exp(T x) {
  return std::exp(x);
}
template <class T>
ATTNCHECK_HOST_DEVICE T tanh(T x) {
  return std::tanh(x);
}

template <class T>
ATTNCHECK_HOST_DEVICE T splat(double x) {
  return x - T{};
}
template <class T>
ATTNCHECK_HOST_DEVICE T square(T x) {
  return x * x;
}

// As in std, max and min give `a` when either is NaN. `b` may be one number for all lanes.
template <class T, class B>
ATTNCHECK_HOST_DEVICE T max(T a, B b) {
  return a < b ? b : a;
}
template <class T, class B>
ATTNCHECK_HOST_DEVICE T min(T a, B b) {
  return b < a ? b : a;
}

template <class T>
ATTNCHECK_HOST_DEVICE auto bits_of(T x) {
  return std::bit_cast<typename BitsOf<T>::Type>(x);
}
template <class T>
ATTNCHECK_HOST_DEVICE T abs(T x) {
  return std::bit_cast<T>(bits_of(x) & (~uint64_t{0} >> 1));
}
// The power of two at or below |x|.
template <class T>
ATTNCHECK_HOST_DEVICE T binade(T x) {
  return std::bit_cast<T>(bits_of(x) & (uint64_t{0x7ff} << 52));
}

template <class T>
struct Uncertain {
  T value{};
  T variance{};    // σ²: of the roundings that are independent of each other
  T systematic{};  // β: the worst-case sum of those that are not
};
using Scalar = Uncertain<double>;

// The most that x is taken to be off.
template <class T>
ATTNCHECK_HOST_DEVICE T reach(const Uncertain<T>& x) {
  return x.systematic + kReach * sqrt(x.variance);
}

// The most that |x| is taken to be.
template <class T>
ATTNCHECK_HOST_DEVICE T size_of(const Uncertain<T>& x) {
  return abs(x.value) + reach(x);
}

// x where the condition holds, and 0 ± 0 elsewhere.
template <class Condition, class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> where(Condition holds, const Uncertain<T>& x) {
  return {holds ? x.value : 0, holds ? x.variance : 0, holds ? x.systematic : 0};
}

// Of two numbers whose errors are independent. `most` is the size of b.
template <class T, class B>
ATTNCHECK_HOST_DEVICE Uncertain<T> product(const Uncertain<T>& a, const Uncertain<B>& b, B most) {
  return {.value = a.value * b.value,
          .variance = a.variance * square(most) + b.variance * square(a.value),
          .systematic = a.systematic * most + b.systematic * abs(a.value)};
}

// x with one more error, which is given relative to `part`.
template <class T, class B>
ATTNCHECK_HOST_DEVICE Uncertain<T> with_relative(Uncertain<T> x, T part,
                                                 const Uncertain<B>& error) {
  x.variance += error.variance * square(part);
  x.systematic += error.systematic * abs(part);
  return x;
}

}  // namespace attncheck::softmax

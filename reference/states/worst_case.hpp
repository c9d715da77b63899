// Worst-case errors of the roundings in a short sum, where they are smaller than some σ would be.
#pragma once

#include <algorithm>

#include "reference/operator.hpp"

namespace attncheck {

// The relative error of the hardware's exp2, log2 and reciprocal, with a few operations round them.
inline double function_error(const Numerics& numerics) {
  return 4 * kFp32.u() + (numerics.polynomial_exp ? 0x1p-13 : 0);
}

// Whether a kernel may cast that input to its working format.
inline bool is_cast(const Case& c, const std::string& input, const Numerics& numerics) {
  const Format& own = info(c.dtype(c.operand(input))).format;
  return numerics.cast_operands &&
         (own.digits > numerics.work.digits || own.max > numerics.work.max);
}

// Rounds to the working format, and remembers whether that can overflow.
struct WorkingFormat {
  const Numerics& numerics;
  bool overflows = false;

  // The largest error of `count` roundings of numbers up to that size. tf32 may be truncated.
  double error(double size, double count = 1) {
    const Format& work = numerics.work;
    overflows |= size > (count > 0 ? work.max : kFp32.max);
    return count * work.u() * (numerics.tf32_operands ? 2 : 1) * std::max(size, work.min_normal);
  }
};

// Zeros without error. No row's errors are taken to average out.
inline Expected exact_zeros(const Index& shape) {
  const Array zeros(shape);
  return {.value = zeros,
          .sigma = zeros,
          .systematic = zeros,
          .coherence = std::vector<float>(zeros.rows(), 1)};
}

}  // namespace attncheck

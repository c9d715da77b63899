// Packs: as many neighbouring channels of a token as one vector register holds.
#pragma once

#include "reference/autodiff/estimate.hpp"

namespace attncheck::linear {

using namespace autodiff;

// Eigen aligns its data to the widest register of the instruction set that is compiled for.
inline constexpr int kLanes = EIGEN_MAX_ALIGN_BYTES / sizeof(double);
using Pack = Eigen::Array<double, 1, kLanes>;

// A row's channels from `first` on, with zeros past its end.
inline Pack load_pack(const double* row, int64_t first, int64_t length) {
  if (first + kLanes <= length) [[likely]]
    return Pack::Map(row + first);
  // A plain vector is put together in its register, and an Eigen array in memory, which stalls.
  [[gnu::vector_size(sizeof(Pack))]] double rest{};
#pragma GCC unroll 8
  for (int n = 0; n < kLanes - 1; ++n) rest[n] = first + n < length ? row[first + n] : 0;
  return Pack::Map(reinterpret_cast<const double*>(&rest));
}

inline Pack load_pack(const Matrix& x, int64_t t, int64_t first) {
  return load_pack(&x(t, 0), first, x.cols());
}

inline Uncertain<Pack> load_pack(const Estimate& x, int64_t t, int64_t first) {
  return {load_pack(x.value, t, first), load_pack(x.variance, t, first)};
}

inline void store_pack(Matrix& x, int64_t t, int64_t first, const Pack& pack) {
  if (first + kLanes <= x.cols()) [[likely]] {
    Pack::Map(&x(t, first)) = pack;
  } else {
    for (int64_t n = 0; n < kLanes && first + n < x.cols(); ++n) x(t, first + n) = pack[n];
  }
}

}  // namespace attncheck::linear

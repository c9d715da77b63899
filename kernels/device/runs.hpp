// Runs of 8 neighbouring channels of a row, which move 16 bytes at a time where the view lets them.
#pragma once

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

inline constexpr int kRun = 8;

template <class T>
struct alignas(16) Run {
  T x[kRun];
};

// Whether the run at `first`, which is in `column` of `view`, is whole, contiguous and aligned.
ATTNCHECK_DEVICE bool moves_as_one(const View& view, const void* first, int column) {
  return view.stride[3] == 1 && column + kRun <= view.columns() &&
         reinterpret_cast<uintptr_t>(first) % 16 == 0;
}

// From a view of T, with zeros past the row's end.
template <class T>
ATTNCHECK_DEVICE Run<float> load_run_of(const View& from, Row row, int column) {
  const T* first = from.address<T>(row, column);
  Run<T> stored{};
  if (moves_as_one(from, first, column)) {
    stored = *reinterpret_cast<const Run<T>*>(first);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (column + i < from.columns()) stored.x[i] = first[i * from.stride[3]];
    }
  }
  Run<float> run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) run.x[i] = to_float(stored.x[i]);
  return run;
}

ATTNCHECK_DEVICE Run<float> load_run(const View& from, Row row, int column) {
  if (from.element == Element::kHalf) return load_run_of<Half>(from, row, column);
  if (from.element == Element::kBfloat16) return load_run_of<Bfloat16>(from, row, column);
  return load_run_of<float>(from, row, column);
}

// To a view of T, as far as the row's end.
template <class T>
ATTNCHECK_DEVICE void store_run_as(const View& to, Row row, int column, const Run<float>& run) {
  Run<T> rounded;
#pragma unroll
  for (int i = 0; i < kRun; ++i) rounded.x[i] = round_to<T>(run.x[i]);
  T* first = to.address<T>(row, column);
  if (moves_as_one(to, first, column)) {
    *reinterpret_cast<Run<T>*>(first) = rounded;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (column + i < to.columns()) first[i * to.stride[3]] = rounded.x[i];
  }
}

// Rounds once, into the view's own dtype.
ATTNCHECK_DEVICE void store_run(const View& to, Row row, int column, const Run<float>& run) {
  if (to.element == Element::kHalf) {
    store_run_as<Half>(to, row, column, run);
  } else if (to.element == Element::kBfloat16) {
    store_run_as<Bfloat16>(to, row, column, run);
  } else {
    store_run_as<float>(to, row, column, run);
  }
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

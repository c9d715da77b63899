// What the threads of a block do together for one line. Element j of a line always belongs to the
// same thread, so threads meet only here.
#pragma once

#include <array>

#include "reference/softmax/bounds/ties.hpp"

namespace attncheck::softmax::gpu {

inline constexpr int kThreads = 128;

// Calls visit(j) for this thread's share of 0 … count − 1.
template <class Visit>
__device__ void each(int64_t count, Visit visit) {
  for (int j = int(threadIdx.x); j < count; j += kThreads) visit(j);
}

// Joins the threads' numbers, in a fixed order, and gives all of them the result. T is a double, or
// a struct of doubles that are joined one by one.
template <class T, class Join>
__device__ T across_block(const T& own, Join join) {
  constexpr int kNumbers = sizeof(T) / alignof(double);
  __shared__ double all[kThreads + 1][kNumbers];
  auto numbers = std::bit_cast<std::array<double, kNumbers>>(own);
  for (int n = 0; n < kNumbers; ++n) all[threadIdx.x][n] = numbers[n];
  __syncthreads();
  each(kNumbers, [&](int n) {
    double joined = all[0][n];
    for (int thread = 1; thread < kThreads; ++thread) joined = join(joined, all[thread][n]);
    all[kThreads][n] = joined;
  });
  __syncthreads();
  for (int n = 0; n < kNumbers; ++n) numbers[n] = all[kThreads][n];
  return std::bit_cast<T>(numbers);
}

template <class T>
__device__ T block_sum(const T& own) {
  return across_block(own, [](double a, double b) { return a + b; });
}
__device__ inline double block_max(double own) {
  return across_block(own, [](double a, double b) { return max(a, b); });
}

template <class Term>
__device__ double sum_over(int64_t count, Term term) {
  double sum = 0;
  each(count, [&](int j) { sum += term(j); });
  return block_sum(sum);
}
template <class Term>
__device__ double max_over(int64_t count, double least, Term term) {
  each(count, [&](int j) { least = max(least, term(j)); });
  return block_max(least);
}

// On entry, ties[j] is twice the bin of element j, plus 1 if it counts. On return it is the count
// of that bin. Shared memory holds a window of the bins, which moves on to the lowest that is left.
__device__ inline void count_ties(int32_t* ties, int64_t length) {
  constexpr int kWindow = 4096;
  __shared__ int counts[kWindow];
  // A count is stored as its complement until all are known, to tell it from a bin.
  const auto lowest_left = [&] {
    return -max_over(length, -kInfinity,
                     [&](int j) { return ties[j] < 0 ? -kInfinity : -double(ties[j] >> 1); });
  };
  while (true) {
    const double lowest = lowest_left();
    if (lowest == kInfinity) break;
    const auto in_window = [&](auto visit) {
      each(length, [&](int j) {
        const int slot = (ties[j] >> 1) - int(lowest);
        if (ties[j] >= 0 && slot < kWindow) visit(j, counts[slot]);
      });
    };
    each(min(int64_t(bins_for(length)), kWindow), [&](int slot) { counts[slot] = 0; });
    __syncthreads();
    in_window([&](int j, int& count) { atomicAdd(&count, ties[j] & 1); });
    __syncthreads();
    in_window([&](int j, int count) { ties[j] = ~count; });
  }
  each(length, [&](int j) { ties[j] = ~ties[j]; });
}

// The rounding of a line of intermediates. See Rounder.
struct Rounding {
  LineRounding rule;
  const int32_t* ties;
  bool overflows;

  // `x` is element j of the line.
  __device__ Scalar operator()(int j, const Scalar& x) const {
    return rule(x, size_of(x), double(ties[j]));
  }
};

// element(j) is asked for once. `ties` is room for the line.
template <class Element>
__device__ Rounding round_line(int64_t length, int32_t* ties, const Format& format,
                               double truncation, Element element) {
  const uint64_t last_bin = bins_for(length) - 1;
  double largest = 0;
  const double total = sum_over(length, [&](int j) {
    const Scalar x = element(j);
    const double size = size_of(x);
    ties[j] = int32_t(2 * (bin_of(size > 0 ? x.value : 0, format) & last_bin)) + int(size > 0);
    largest = max(largest, size);
    return size;
  });
  count_ties(ties, length);
  return {LineRounding(format, truncation, total), ties, block_max(largest) > format.max};
}

}  // namespace attncheck::softmax::gpu

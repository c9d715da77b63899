// The online softmax of one query row, and what the backward pass keeps of it.
#pragma once

#include "kernels/device/rowwise.hpp"
#include "kernels/device/runs.hpp"
#include "kernels/softmax/problem.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

// The two parts of the LSE stay apart: in fp32, log(sum) vanishes beside a maximum of 1e11.
struct alignas(16) RowStatistics {
  float shift;
  float inverse_sum;
  float delta;    // dO . O
  float padding;  // written with `delta`, as the four are loaded together

  ATTNCHECK_DEVICE void set_delta(float value) {
    delta = value;
    padding = 0;
  }

  template <Underflow U = Underflow::kGradual>
  ATTNCHECK_DEVICE float probability(float score) const {
    return exponential<U>(score - shift) * inverse_sum;
  }
};

// Statistics are stored as [b, hq, tq].
ATTNCHECK_DEVICE int64_t statistics_index(const Problem& p, Row query) {
  return (query.batch * p.hq + query.head) * p.mask.tq + query.token;
}

struct OnlineSoftmax {
  float max = -kInfinity;
  float sum = 0;  // of weight(score), over the keys so far

  // Before the first visible key, subtracting the maximum would give inf - inf.
  ATTNCHECK_DEVICE float shift() const { return max == -kInfinity ? 0 : max; }
  ATTNCHECK_DEVICE float inverse_sum() const { return sum == 0 ? 0 : 1 / sum; }

  template <Underflow U = Underflow::kGradual>
  ATTNCHECK_DEVICE float weight(float score) const {
    return exponential<U>(score - shift());
  }

  // Returns the factor by which all earlier weights shrink.
  ATTNCHECK_DEVICE float raise_max(float candidate) {
    const float old_max = max;
    max = larger(max, candidate);
    const float correction = weight(old_max);
    sum = rounded_product(sum, correction);  // the same bits in every compiled variant
    return correction;
  }
};

// Writes the LSE, which is -inf for a row that sees no key, and the statistics.
ATTNCHECK_DEVICE void finish_row(const Problem& p, RowStatistics* statistics, Row query,
                                 const OnlineSoftmax& softmax) {
  if (p.lse.present()) p.lse.store(query, 0, softmax.shift() + natural_log(softmax.sum));
  RowStatistics& row = statistics[statistics_index(p, query)];
  row.shift = softmax.shift();
  row.inverse_sum = softmax.inverse_sum();
}

struct DeltaParams {
  Problem problem;
  View o;
  View d_o;
  RowStatistics* statistics;
};

// delta = dO . O, which equals the sum over keys of P dP. T is the element type of `d_o`.
template <class T>
ATTNCHECK_DEVICE void store_delta(const DeltaParams& p, int64_t row) {
  const bool in_range = row < p.o.rows();
  const Row query = in_range ? p.o.row(row) : Row{};
  const int columns = in_range ? p.o.columns() : 0;
  float delta = 0;
  if constexpr (std::is_same_v<T, float>) {
    // In the order of `plain`'s dP, so that the two cancel exactly where one key has all the
    // weight.
    const T* d_o = p.d_o.address<T>(query);
    for (int c = assigned_column(); c < columns; c += kRowLanes) {
      delta = multiply_add(d_o[c], p.o.load(query, c), delta);
    }
  } else {
    for (int c = assigned_column() * kRun; c < columns; c += kRowLanes * kRun) {
      const Run<float> d_o = load_run_of<T>(p.d_o, query, c);
      const Run<float> o = load_run(p.o, query, c);
#pragma unroll
      for (int i = 0; i < kRun; ++i) delta = multiply_add(d_o.x[i], o.x[i], delta);
    }
  }
  delta = sum_across<kRowLanes>(delta);
  if (in_range && assigned_column() == 0) {
    p.statistics[statistics_index(p.problem, query)].set_delta(delta);
  }
}

template <class T>
ATTNCHECK_KERNEL void delta_kernel(const DeltaParams p) {
  store_delta<T>(p, assigned_row());
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

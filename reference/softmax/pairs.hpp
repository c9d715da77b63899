// What stands between a query and each key besides their product: windows, masks, biases, dropout.
#pragma once

#include <cmath>

#include "fixtures/inputs.hpp"

namespace attncheck {

namespace softmax {
class OperandStep;
}

// A case's options as numbers. Those that its operator lacks stay off.
struct Settings {
  double scale = 1;
  bool top_left = false;     // query i stands at key i, and not at i + keys − queries
  int64_t left = INT32_MAX;  // how far a query sees from there
  int64_t right = INT32_MAX;
  double softcap = 0;
  double dropout = 0;
  double k_scale = 1;
  double v_scale = 1;
  // What a kernel may take off the scores in place of their maximum.
  double fixed_shift = -INFINITY;
  const softmax::OperandStep* step = nullptr;  // by which the kernel computes Q and K first
};

// One query of one head.
struct Query {
  int64_t begin = 0;  // of the keys in its window
  int64_t end = 0;
  int64_t position = 0;
  double slope = 0;
  double sink = -INFINITY;
  const double* bias = nullptr;
  const double* keep = nullptr;
  std::vector<bool> mask;

  [[nodiscard]] bool sees(int64_t key) const {
    return key >= begin && key < end && (mask.empty() || mask[key]) &&
           (bias == nullptr || bias[key] > -INFINITY);
  }
};

class Pairs {
 public:
  // `inputs` must outlive it and its queries.
  Pairs(const Case& c, const Settings& settings, const Arrays& inputs);

  [[nodiscard]] Query query(int64_t b, int64_t token, int64_t head) const;

  const std::vector<int64_t> queries;  // of each sequence
  const std::vector<int64_t> keys;

 private:
  Settings settings_;
  const Array* bias_;
  const Array* keep_;
  const Array* slopes_;
  const Array* sinks_;
  RowReader mask_;
  Index mask_shape_{};
};

// The row of a tensor whose axes of size 1 are broadcast.
inline Index broadcast_row(const Index& shape, const Index& at) {
  return {at[0] % shape[0], at[1] % shape[1], at[2] % shape[2], 0};
}

}  // namespace attncheck

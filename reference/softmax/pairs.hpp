// What stands between a query and each key besides their product: windows, masks, trees, lists of
// keys, biases, dropout.
#pragma once

#include <cmath>
#include <utility>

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
  int64_t chunk = 0;  // a query sees only the keys in its own chunk of this many positions
  double softcap = 0;
  double dropout = 0;
  double q_scale = 1;
  double k_scale = 1;
  double v_scale = 1;
  double rotation_variance = 0;  // relative, of each element of a Q and a K that the kernel rotates
  // What a kernel may take off the scores in place of their maximum.
  double fixed_shift = -INFINITY;
  const softmax::OperandStep* step = nullptr;  // by which the kernel computes Q and K first
};

// The positions that a query at this position can see: from the first to before the second.
std::pair<int64_t, int64_t> reach_of(const Settings& settings, int64_t position);

// One query of one head.
struct Query {
  int64_t begin = 0;  // of the keys in its window
  int64_t end = 0;
  int64_t position = 0;
  double slope = 0;
  double sink = -INFINITY;
  double d_lse = 0;  // the gradient that arrives at its LSE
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
  // The keys that a query's list names, each as often as it counts.
  [[nodiscard]] std::vector<int64_t> listed(int64_t b, int64_t token, int64_t kv_head) const;
  // Where nothing else depends on a key's place, a query's listed keys can be gathered and taken as
  // all its keys. `query` then leaves the list to its caller.
  [[nodiscard]] bool gathers() const { return gathers_; }
  // Throws UsageError, with the place, for an index or a position that no caller could pass.
  void require_possible() const;

  const std::vector<int64_t> queries;  // of each sequence
  const std::vector<int64_t> keys;

 private:
  [[nodiscard]] std::span<const double> entries(int64_t b, int64_t token, int64_t kv_head) const;
  void hide_outside_tree(int64_t b, int64_t token, Query& query) const;
  void require_possible_list(int64_t b, int64_t token, int64_t kv_head) const;

  Settings settings_;
  const Array* bias_;
  const Array* keep_;
  const Array* slopes_;
  const Array* sinks_;
  const Array* d_lse_;
  RowReader mask_;
  Index mask_shape_{};
  const Array* positions_;
  RowReader tree_mask_;
  const Array* indices_;
  const Array* list_lengths_;
  int64_t most_keys_;
  int64_t group_;
  int64_t block_ = 1;     // keys to an entry of a list
  std::string repeated_;  // how an entry counts that a list has twice
  bool gathers_ = false;
};

// The row of a tensor whose axes of size 1 are broadcast.
inline Index broadcast_row(const Index& shape, const Index& at) {
  return {at[0] % shape[0], at[1] % shape[1], at[2] % shape[2], 0};
}

}  // namespace attncheck

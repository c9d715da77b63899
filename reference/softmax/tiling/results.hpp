// The way from tiles back to whole tensors.
#pragma once

#include <mutex>

#include "reference/operator.hpp"
#include "reference/softmax/tiling/slice.hpp"

namespace attncheck::softmax {

// One KV head of one sequence, or of one token whose keys are gathered.
struct Place {
  int64_t b;
  int64_t kv_head;
  int64_t group;                // its query heads
  std::vector<int64_t> tokens;  // the queries that are checked
  std::vector<int64_t> keys;    // where they are gathered

  [[nodiscard]] int64_t queries() const { return group * std::ssize(tokens); }
  // Where a row of a slice's factor lies in its tensor.
  [[nodiscard]] Index locate(int64_t row, bool by_query) const {
    if (!by_query) return {b, keys.empty() ? row : keys[row], kv_head, 0};
    const int64_t count = std::ssize(tokens);
    return {b, tokens[row % count], kv_head * group + row / count, 0};
  }
};

// Threads may add tiles at the same time, but for those that share rows of a bias.
class Results {
 public:
  Results(const Case& c, const Pairs& pairs, bool bounds, int threads);

  [[nodiscard]] bool shares_bias() const { return shares_bias_; }
  void guess_output(const Slice& slice, const Place& place);
  void add(const QueryTile& tile, const Place& place, Range rows);
  void add(const KeyTile& tile, const Place& place, Range keys);
  Expectations finish() &&;

 private:
  void note_overflow(const std::string& name, bool overflows);
  void scatter(const std::string& name, const Sums& sums, const Place& place, Range rows,
               bool by_query);

  bool bounds_;
  bool shares_bias_ = false;
  std::vector<Scalar> sink_terms_;  // one for each row of O
  Expectations all_;
  std::mutex mutex_;
};

}  // namespace attncheck::softmax

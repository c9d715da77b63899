// Rotates Q and the new keys, writes the caches, and attends over them.
#include "reference/softmax/append.hpp"

#include <algorithm>

#include "fixtures/sequences.hpp"
#include "reference/roundoff.hpp"
#include "reference/softmax/tiling/evaluation.hpp"

namespace attncheck {
namespace {

class Rotation {
 public:
  // Framework operations in 16 bits round each product. A kernel works in fp32, and rounds once.
  Rotation(const Case& c, const Arrays& inputs, const Numerics& numerics)
      : pairs_(c.integer("rotary_dim") / 2),
        interleaved_(c.meets({"rotary_interleaved"})),
        arithmetic_(numerics.scores ? numerics.work : kFp32),
        cos_(pairs_ > 0 ? &inputs.at("rotary_cos") : nullptr),
        sin_(pairs_ > 0 ? &inputs.at("rotary_sin") : nullptr) {}

  // Turns a row in place. `errors`, unless null, gets the most that each result is off before its
  // last rounding.
  void apply(int64_t position, double* row, double* errors) {
    for (int64_t m = 0; m < pairs_; ++m) {
      const int64_t first = interleaved_ ? 2 * m : m;
      const int64_t second = interleaved_ ? 2 * m + 1 : m + pairs_;
      const double cos = (*cos_)[{position, m}];
      const double sin = (*sin_)[{position, m}];
      const auto set = [&](int64_t channel, double a, double b) {
        row[channel] = a + b;
        largest_ = std::max(largest_, std::abs(a) + std::abs(b));
        if (errors == nullptr) return;
        errors[channel] =
            2 * arithmetic_.u() * (std::abs(a) + std::abs(b) + arithmetic_.min_normal) +
            2 * kFp32.min_normal;
      };
      const double x = row[first];
      const double y = row[second];
      set(first, x * cos, -y * sin);
      set(second, x * sin, y * cos);
    }
  }

  // Of a result that is rounded to `work`, relative to it: that rounding, and the two products'.
  [[nodiscard]] double variance(const Format& work) const {
    return pairs_ > 0 ? variance_of(work) + 2 * variance_of(arithmetic_) : 0;
  }
  [[nodiscard]] double largest() const { return largest_; }

 private:
  int64_t pairs_;
  bool interleaved_;
  Format arithmetic_;
  const Array* cos_;
  const Array* sin_;
  double largest_ = 0;
};

Expected exactly(Array value) {
  const Index shape = value.shape;
  const int64_t rows = value.rows();
  return {.value = std::move(value),
          .sigma = Array(shape),
          .systematic = Array(shape),
          .coherence = std::vector<float>(rows, 1)};
}

}  // namespace

Expectations evaluate_appended(const Case& c, const Settings& settings, const Arrays& inputs,
                               const Numerics& numerics, int threads) {
  const auto queries = sequence_lengths(c, "tq");
  const auto keys = sequence_lengths(c, "tk");
  const bool in_order = c.meets({"causal", "window_left", "window_right", "attention_chunk"});
  Rotation rotation(c, inputs, numerics);
  Arrays seen = inputs;
  Array& q = seen.at("q");
  Array& k = seen.at("k");
  Array k_errors(k.shape);
  for (int64_t b = 0; b < std::ssize(keys); ++b) {
    const int64_t before = keys[b] - queries[b];
    for (const std::string name : {"k", "v"}) {
      Array& cache = seen.at(name);
      const auto token = [&](int64_t t) {
        return cache.values.begin() + flatten(cache.shape, {b, t});
      };
      const Array& fresh = inputs.at(name + "_new");
      std::copy_n(fresh.values.begin() + flatten(fresh.shape, {b}),
                  queries[b] * fresh.shape[2] * fresh.shape[3], token(before));
      std::fill(token(keys[b]), token(cache.shape[1]), 0);
    }
    for (int64_t t = 0; t < queries[b]; ++t) {
      for (Index at{b, before + t}; at[2] < k.shape[2]; ++at[2]) {
        rotation.apply(before + t, &k[at], &k_errors[at]);
      }
      for (Index at{b, t}; at[2] < q.shape[2]; ++at[2]) {
        rotation.apply(before + (in_order ? t : 0), &q[at], nullptr);
      }
    }
  }

  Settings rotated = settings;
  rotated.rotation_variance = rotation.variance(numerics.work);
  Expectations all = evaluate_softmax(c, rotated, seen, numerics, threads);
  (all["k_after"] = exactly(std::move(k))).systematic = std::move(k_errors);
  for (auto& [name, expected] : all)
    expected.may_overflow |= rotation.largest() > numerics.work.max;
  all["v_after"] = exactly(std::move(seen.at("v")));
  return all;
}

}  // namespace attncheck

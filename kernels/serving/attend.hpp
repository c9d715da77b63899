// One warp attends for one query of one head. In a tile, each lane scores a key and stages its
// values in shared memory; then the lanes share out the channels.
#pragma once

#include "kernels/serving/problem.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace serving {

// To e4m3, to nearest with ties to even. Adding 2^23 steps leaves a whole number of them.
ATTNCHECK_DEVICE float round_to_fp8(float x) {
  float step = 0x1p-9F;
  while (x >= 16 * step && step < 32) step *= 2;
  return (x + 0x1p23F * step) - 0x1p23F * step;
}

class Attention {
 public:
  ATTNCHECK_ANYWHERE static size_t shared_bytes(const Problem& p) {
    return sizeof(float) * (kWarpSize + p.q.view.columns() + (kWarpSize + 1) * p.v.view.columns());
  }

  ATTNCHECK_DEVICE Attention(const Problem& p, const Query& query)
      : p_(p),
        query_(query),
        width_(p.v.view.columns()),
        weights_(&shared_memory<float>()),
        q_(weights_ + kWarpSize),
        output_(q_ + p.q.view.columns()),
        values_(output_ + width_) {
    const Row row = query.queries.row(query.token, query.head);
    if (p.rotary.pairs > 0) {
      const int position = query.prefix + (p.rotary.queries_in_order ? query.token : 0);
      for (int c = lane_index(); c < p.q.view.columns(); c += kWarpSize) {
        q_[c] = p.rotary.channel(p.q.view, row, c, position);
      }
    } else if (lane_index() == 0) {
      const float q_descale = p.q.descale(query.sequence, query.token, query.head, query.kv_head);
      p.q.each(row, [&](int c, float x) { q_[c] = q_descale * x; });
    }
    for (int c = lane_index(); c < width_; c += kWarpSize) output_[c] = 0;
    if (p.sinks.present()) {
      max_ = p.sinks.load({query.head, 0, 0}, 0);
      sum_ = 1;
    }
    block_barrier();
  }

  // Each lane brings a key, which may be hidden, or lie outside the sequence.
  ATTNCHECK_DEVICE void add_tile(int64_t key) {
    const bool seen = p_.sees(query_, key);
    float* staged = values_ + width_ * lane_index();
    if (seen) {
      stage(static_cast<int>(key), staged);
    } else {
      for (int c = 0; c < width_; ++c) staged[c] = 0;
    }
    const float score = seen ? score_of(static_cast<int>(key)) : -kInfinity;
    weights_[lane_index()] = score;
    block_barrier();
    float max = max_;
    for (int j = 0; j < kWarpSize; ++j) max = larger(max, weights_[j]);
    const float earlier = max_ == max ? 1 : exponential(max_ - max);
    block_barrier();
    weights_[lane_index()] = seen ? exponential(score - max) : 0;
    max_ = max;
    sum_ *= earlier;
    block_barrier();
    for (int j = 0; j < kWarpSize; ++j) sum_ += weights_[j];
    if (p_.q.fp8) {  // As on fp8 tensor cores. The denominator keeps the unrounded weights.
      block_barrier();
      weights_[lane_index()] = round_to_fp8(256 * weights_[lane_index()]) / 256;
      block_barrier();
    }
    for (int c = lane_index(); c < width_; c += kWarpSize) {
      float output = earlier * output_[c];
      for (int j = 0; j < kWarpSize; ++j) output += weights_[j] * values_[j * width_ + c];
      output_[c] = output;
    }
    block_barrier();
  }

  // The keys from `first` to before `end`.
  ATTNCHECK_DEVICE void add_range(int64_t first, int64_t end) {
    for (; first < smaller<int64_t>(end, query_.keys.length); first += kWarpSize) {
      add_tile(first + lane_index() < end ? first + lane_index() : -1);
    }
  }

  ATTNCHECK_DEVICE void add_list() {
    const Row row = query_.queries.row(query_.token, query_.kv_head);
    int count = p_.indices.columns();
    if (p_.list_lengths.present()) count = read_int(p_.list_lengths, {row.batch, row.token, 0});
    const int64_t block = p_.index_block;
    for (int i = 0; i < count; i += block == 1 ? kWarpSize : 1) {
      if (block == 1) {
        add_tile(i + lane_index() < count ? read_int(p_.indices, row, i + lane_index()) : -1);
      } else if (const int entry = read_int(p_.indices, row, i); entry >= 0) {
        add_range(entry * block, (entry + 1) * block);
      }
    }
  }

  ATTNCHECK_DEVICE void finish() const {
    const Row row = query_.queries.row(query_.token, query_.head);
    for (int c = lane_index(); c < width_; c += kWarpSize) {
      p_.o.store(row, c, sum_ == 0 ? 0 : output_[c] / sum_);
    }
    if (lane_index() == 0) p_.lse.store(row, 0, max_ + natural_log(sum_));
  }

 private:
  ATTNCHECK_DEVICE Row row_of(int key) const {
    return p_.pages.row(query_.keys, key, query_.kv_head);
  }

  ATTNCHECK_DEVICE float descale(const Input& x, int key) const {
    return x.descale(query_.sequence, key, query_.kv_head, query_.kv_head);
  }

  ATTNCHECK_DEVICE void stage(int key, float* staged) const {
    p_.v.each(row_of(key),
              [&, factor = descale(p_.v, key)](int c, float x) { staged[c] = factor * x; });
  }

  ATTNCHECK_DEVICE float score_of(int key) const {
    float product = 0;
    p_.k.each(row_of(key), [&](int c, float x) { product += q_[c] * x; });
    const float score = rounded_product(p_.scale, descale(p_.k, key) * product);
    return multiply_add(score, 0,
                        score);  // An overflow becomes NaN, and so is not taken as hidden.
  }

  const Problem& p_;
  const Query& query_;
  int width_;
  float* weights_;  // [lane]: the scores, and then their weights
  float* q_;
  float* output_;
  float* values_;  // [lane, channel]
  float max_ = -kInfinity;
  float sum_ = 0;
};

}  // namespace serving
}  // namespace attncheck::inline ATTNCHECK_TARGET

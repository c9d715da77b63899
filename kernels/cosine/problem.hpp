// One cosine_attention call as the kernel sees it: tensors, sizes, and the score of each pair.
#pragma once

#include <cstring>

#include "kernels/device/pairwise.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::cosine {

struct Pair {
  Row query;
  int64_t key;
};

struct Problem {
  View q, k, v, o;
  View mask, bias;              // [b, tq, hq, tk], with a stride of 0 along what they share
  View d_o, dq, dk, dv, dbias;  // absent unless wanted
  int64_t batch;
  int64_t tq;
  int64_t tk;
  int64_t hq;
  int64_t heads_per_kv;
  int64_t diagonal;  // query i sees key j when j <= i + diagonal
  int groups;
  float scale;

  // One past the last key that `query` can see.
  ATTNCHECK_DEVICE int64_t key_end(int64_t query) const {
    return smaller(tk, query + diagonal + 1);
  }

  // The first query that can see `key`.
  ATTNCHECK_DEVICE int64_t query_begin(int64_t key) const {
    return larger<int64_t>(0, key - diagonal);
  }

  // From the product of the unit vectors. -inf for a hidden pair, and for padding.
  ATTNCHECK_DEVICE float score(Pair pair, float product) const {
    if (pair.query.token >= tq || pair.key >= key_end(pair.query.token)) return -kInfinity;
    const int key = static_cast<int>(pair.key);
    if (mask.present() && *mask.address<uint8_t>(pair.query, key) == 0) return -kInfinity;
    const float scaled = rounded_product(product, scale);
    return bias.present() ? scaled + bias.load(pair.query, key) : scaled;
  }
};

inline Problem read_problem(const attncheck_call* call) {
  const View q = find_view(call, "q");
  const View k = find_view(call, "k");
  const int64_t tq = q.shape[1];
  const int64_t tk = k.shape[1];
  const bool causal = std::strcmp(attncheck_find_option(call, "causal")->text, "none") != 0;
  return {.q = q,
          .k = k,
          .v = find_view(call, "v"),
          .o = find_view(call, "o"),
          .mask = find_pairwise(call, "mask"),
          .bias = find_pairwise(call, "bias"),
          .d_o = find_view(call, "do"),
          .dq = find_view(call, "dq"),
          .dk = find_view(call, "dk"),
          .dv = find_view(call, "dv"),
          .dbias = find_pairwise(call, "dbias"),
          .batch = q.shape[0],
          .tq = tq,
          .tk = tk,
          .hq = q.shape[2],
          .heads_per_kv = q.shape[2] / larger<int64_t>(1, k.shape[2]),
          .diagonal = causal ? tk - tq : tk,
          .groups = static_cast<int>(attncheck_find_option(call, "groups")->number),
          .scale = static_cast<float>(attncheck_find_option(call, "scale")->number)};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::cosine

// One softmax_attention call as the kernels see it: tensors, sizes, scale and mask.
#pragma once

#include <cstring>

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

// Query i sees key j when j <= i + diagonal.
struct Mask {
  int64_t tq;
  int64_t tk;
  int64_t diagonal;

  // One past the last key that `query` sees.
  ATTNCHECK_DEVICE int64_t key_end(int64_t query) const {
    return larger<int64_t>(0, smaller(tk, query + diagonal + 1));
  }

  // Whether `query` sees every key below `end`.
  ATTNCHECK_DEVICE bool sees_all(int64_t query, int64_t end) const {
    return end <= tk && end - 1 - diagonal <= query;
  }

  // The first query that sees `key`, or tq.
  ATTNCHECK_DEVICE int64_t query_begin(int64_t key) const {
    return larger<int64_t>(0, smaller(tq, key - diagonal));
  }
};

struct Problem {
  View q, k, v, o, lse;
  View d_o, dq, dk, dv;  // absent unless wanted
  int64_t batch;
  int64_t hq;
  int64_t hkv;
  int64_t group;  // query head h reads KV head h / group
  int head_dim;
  int value_dim;
  float scale;
  Mask mask;

  bool wants_gradients() const { return dq.present() || dk.present() || dv.present(); }
};

inline int64_t read_diagonal(const attncheck_call* call, int64_t tq, int64_t tk) {
  const attncheck_option* causal = attncheck_find_option(call, "causal");
  if (causal != nullptr && std::strcmp(causal->text, "top_left") == 0) return 0;
  if (causal != nullptr && std::strcmp(causal->text, "bottom_right") == 0) return tk - tq;
  return tk;
}

inline Problem read_problem(const attncheck_call* call) {
  const View q = find_view(call, "q");
  const View k = find_view(call, "k");
  const View v = find_view(call, "v");
  const attncheck_option* scale = attncheck_find_option(call, "scale");
  const int64_t tq = q.shape[1];
  const int64_t tk = k.shape[1];
  return {.q = q,
          .k = k,
          .v = v,
          .o = find_view(call, "o"),
          .lse = find_view(call, "lse"),
          .d_o = find_view(call, "do"),
          .dq = find_view(call, "dq"),
          .dk = find_view(call, "dk"),
          .dv = find_view(call, "dv"),
          .batch = q.shape[0],
          .hq = q.shape[2],
          .hkv = k.shape[2],
          .group = q.shape[2] / larger<int64_t>(1, k.shape[2]),
          .head_dim = q.columns(),
          .value_dim = v.columns(),
          .scale = static_cast<float>(scale != nullptr ? scale->number
                                                       : 1 / __builtin_sqrt(q.columns())),
          .mask = {.tq = tq, .tk = tk, .diagonal = read_diagonal(call, tq, tk)}};
}

// NULL, or why no bundled kernel takes the problem.
inline const char* common_refusal(const Problem& p) {
  const View* views[] = {&p.q, &p.k, &p.v, &p.o, &p.lse, &p.d_o, &p.dq, &p.dk, &p.dv};
  for (const View* view : views) {
    if (view->element == Element::kUnsupported) return "dtypes are fp32, fp16 and bf16";
  }
  if (p.head_dim < 1 || p.value_dim < 1) return "head dims start at 1";
  if (__builtin_isinf(p.scale)) return "the scale is beyond the range of fp32";
  return nullptr;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

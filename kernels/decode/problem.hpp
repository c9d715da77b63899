// One decoding call as the kernels see it: where each sequence lies, and what each query sees.
#pragma once

#include "kernels/decode/cache.hpp"
#include "kernels/decode/pairs.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

inline constexpr int kMaxQueries = 8;
inline constexpr int kMaxHeadDim = 576;
inline constexpr int64_t kUnbounded = int64_t{1} << 32;

ATTNCHECK_DEVICE int read_index(const View& table, int64_t i, int64_t j = 0) {
  return *table.address<int32_t>({i, j, 0});
}

// The queries or the keys of one sequence, in a tensor that is not paged.
struct Span {
  int64_t batch;
  int64_t first;
  int length;

  ATTNCHECK_DEVICE Row row(int64_t token, int64_t head) const {
    return {batch, first + token, head};
  }
};

struct Lengths {
  View offsets;  // packed: cu_seqlens
  View used;     // padded or paged: seqused
  int most;

  ATTNCHECK_DEVICE Span of(int64_t sequence) const {
    if (used.present()) return {sequence, 0, read_index(used, sequence)};
    if (!offsets.present()) return {sequence, 0, most};
    const int first = read_index(offsets, sequence);
    return {0, first, read_index(offsets, sequence + 1) - first};
  }
};

struct Query {
  int64_t sequence;
  int token;
  int64_t head;
  int64_t position;  // among the keys
};

struct Problem {
  View q, o, lse;
  Cache k, v;
  View mask, bias;  // [b, h, tq, tk]
  View slopes, sinks;
  View block_table;
  Lengths queries, keys;
  int64_t batch;
  int64_t hq;
  int64_t hkv;
  int64_t group;  // query head h reads KV head h / group
  uint32_t page;  // 0: not paged
  int splits;     // as asked for; 0: ours to choose
  bool top_left;
  int64_t left, right;  // a query sees the keys from position - left to position + right
  float scale;
  float softcap;
  bool scale_alone;  // no mask, bias, softcap or slopes

  ATTNCHECK_DEVICE Row key_row(const Span& span, uint32_t key, int64_t head) const {
    if (page == 0) return span.row(key, head);
    return {read_index(block_table, span.batch, key / page), key % page, head};
  }

  // -inf for a hidden key.
  ATTNCHECK_DEVICE float score(const Query& query, int key, float product) const {
    const int64_t ahead = key - query.position;
    const Row pair{query.sequence, query.head, query.token};
    if (ahead < -left || ahead > right) return -kInfinity;
    float s = rounded_product(scale, product);
    s = multiply_add(s, 0, s);  // An overflow becomes NaN, and so cannot pass for a hidden key.
    if (scale_alone) return s;

    if (mask.present() && *mask.address<uint8_t>(pair, key) == 0) return -kInfinity;
    const float added = bias.present() ? bias.load(pair, key) : 0;
    if (added == -kInfinity) return added;
    if (softcap > 0) s = rounded_product(softcap, hyperbolic_tangent(s / softcap));
    if (slopes.present()) {
      const auto distance = static_cast<float>(larger(ahead, -ahead));
      s = multiply_add(-slopes.load({query.head, 0, 0}, 0), distance, s);
    }
    return s + added;
  }
};

inline View find_broadcast(const attncheck_call* call, const char* name) {
  View view = find_view(call, name);
  for (int axis = 0; axis < 4; ++axis) view.stride[axis] *= view.shape[axis] > 1;
  return view;
}

inline Problem read_problem(const attncheck_call* call) {
  const auto number = [&](const char* name) { return attncheck_find_option(call, name)->number; };
  const auto real = [&](const char* name) { return static_cast<float>(number(name)); };
  const auto whole = [&](const char* name) { return static_cast<int>(number(name)); };
  const auto window = [&](const char* name) { return whole(name) < 0 ? kUnbounded : whole(name); };
  const char* causal = attncheck_find_option(call, "causal")->text;
  Problem p{.q = find_view(call, "q"),
            .o = find_view(call, "o"),
            .lse = find_view(call, "lse"),
            .k = find_cache(call, "k", whole("d"), real("k_scale")),
            .v = find_cache(call, "v", whole("dv"), real("v_scale")),
            .mask = find_broadcast(call, "mask"),
            .bias = find_broadcast(call, "bias"),
            .slopes = find_view(call, "alibi_slopes"),
            .sinks = find_view(call, "sinks"),
            .block_table = find_view(call, "block_table"),
            .queries = {find_view(call, "cu_seqlens_q"), find_view(call, "seqused_q"), whole("tq")},
            .keys = {find_view(call, "cu_seqlens_k"), find_view(call, "seqused_k"), whole("tk")},
            .batch = whole("b"),
            .hq = whole("hq"),
            .hkv = whole("hkv"),
            .group = whole("hq") / whole("hkv"),
            .page = static_cast<uint32_t>(whole("page")),
            .splits = whole("splits"),
            .top_left = std::strcmp(causal, "top_left") == 0,
            .left = window("window_left"),
            .right = std::strcmp(causal, "none") == 0 ? window("window_right") : 0,
            .scale = real("scale"),
            .softcap = real("softcap")};
  p.scale_alone = !p.mask.present() && !p.bias.present() && p.softcap == 0 && !p.slopes.present();
  return p;
}

}  // namespace decode
}  // namespace attncheck::inline ATTNCHECK_TARGET

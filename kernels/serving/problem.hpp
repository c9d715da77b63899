// One serving call as the kernels see it: what each query sees, and how new tokens are rotated.
#pragma once

#include "kernels/serving/tensors.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace serving {

using decode::kMaxHeadDim;
using decode::kUnbounded;

struct Rotary {
  View cos, sin;  // [position, pair]
  int pairs;
  bool interleaved;
  bool queries_in_order;  // else each is rotated as the first

  // Channel c of a row of x, rotated for that position, and rounded as x is.
  ATTNCHECK_DEVICE float channel(const View& x, Row row, int c, int64_t position) const {
    if (c >= 2 * pairs) return x.load(row, c);
    const bool second = interleaved ? c % 2 == 1 : c >= pairs;
    const int partner = interleaved ? c ^ 1 : second ? c - pairs : c + pairs;
    const Row angle{position, interleaved ? c / 2 : c % pairs, 0};
    const float across = x.load(row, partner) * sin.load(angle, 0);
    const float turned = x.load(row, c) * cos.load(angle, 0) + (second ? across : -across);
    if (x.element == Element::kHalf) return to_float(round_to<Half>(turned));
    return x.element == Element::kBfloat16 ? to_float(round_to<Bfloat16>(turned)) : turned;
  }
};

// One query of one head.
struct Query {
  int64_t sequence;
  Span queries, keys;
  int token;
  int64_t head;
  int64_t kv_head;
  int prefix;          // the keys before the first query
  int64_t begin, end;  // of the positions that it sees
};

struct Problem {
  Input q, k, v;
  View o, lse, sinks;
  View k_new, v_new, lengths_before;
  View positions, tree_mask;
  View indices, list_lengths;
  Lengths queries, keys;
  Pages pages;
  Rotary rotary;
  int64_t batch, hq, hkv;
  int64_t left, right, chunk;
  int index_block;
  bool top_left;
  float scale;

  // A draft token stands where its depth in the tree puts it.
  ATTNCHECK_DEVICE int64_t position_of(const Query& query, int64_t key) const {
    if (!positions.present() || key < query.prefix) return key;
    return read_int(positions, query.queries.row(key - query.prefix, 0));
  }

  ATTNCHECK_DEVICE Query query(int64_t b, int token, int64_t head) const {
    Query query{b, queries.of(b), pages.keys(keys, b), token, head, head / (hq / hkv)};
    if (token >= query.queries.length) return query;
    query.prefix = query.keys.length - query.queries.length;
    const int64_t position = top_left ? token : position_of(query, query.prefix + token);
    query.begin = position - left;
    query.end = position + right + 1;
    if (chunk > 0) {
      const int64_t start = position - (position % chunk + chunk) % chunk;
      query.begin = larger(query.begin, start);
      query.end = smaller(query.end, start + chunk);
    }
    return query;
  }

  ATTNCHECK_DEVICE bool sees(const Query& query, int64_t key) const {
    if (key < 0 || key >= query.keys.length) return false;
    const int64_t position = position_of(query, key);
    if (position < query.begin || position >= query.end) return false;
    const Row row{query.sequence, 0, query.token};
    return !tree_mask.present() || *tree_mask.address<uint8_t>(row, static_cast<int>(key)) != 0;
  }
};

inline Problem read_problem(const attncheck_call* call) {
  const auto view = [&](const char* name) { return find_view(call, name); };
  const auto whole = [&](const char* name) { return static_cast<int>(number(call, name)); };
  const auto window = [&](const char* name) { return whole(name) < 0 ? kUnbounded : whole(name); };
  Problem p{.q = find_input(call, 'q'),
            .k = find_input(call, 'k'),
            .v = find_input(call, 'v'),
            .o = view("o"),
            .lse = view("lse"),
            .sinks = view("sinks"),
            .k_new = view("k_new"),
            .v_new = view("v_new"),
            .lengths_before = view("seqused_before"),
            .positions = view("tree_positions"),
            .tree_mask = view("tree_mask"),
            .indices = view("indices"),
            .list_lengths = view("topk_length"),
            .queries = {view("cu_seqlens_q"), view("seqused_q"), whole("tq")},
            .keys = {view("cu_seqlens_k"), view("seqused_k"), whole("tk")},
            .pages = {whole("page"), view("block_table"), view("page_indptr"), view("page_indices"),
                      view("last_page_len"), view("cache_batch_idx"), view("cache_leftpad")},
            .rotary = {view("rotary_cos"), view("rotary_sin"), whole("rotary_dim") / 2,
                       has(call, "rotary_interleaved", "yes")},
            .batch = whole("b"),
            .hq = whole("hq"),
            .hkv = whole("hkv"),
            .left = window("window_left"),
            .right = has(call, "causal", "none") ? window("window_right") : 0,
            .chunk = whole("attention_chunk"),
            .index_block = whole("index_block"),
            .top_left = has(call, "causal", "top_left"),
            .scale = static_cast<float>(number(call, "scale"))};
  p.rotary.queries_in_order = p.left != kUnbounded || p.right != kUnbounded || p.chunk > 0;
  return p;
}

}  // namespace serving
}  // namespace attncheck::inline ATTNCHECK_TARGET

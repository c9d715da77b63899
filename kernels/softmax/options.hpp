// The opt-in options of a softmax_attention call, as `plain` and the flash kernels read them.
#pragma once

#include <initializer_list>
#include <utility>

#include "kernels/device/pairwise.hpp"
#include "kernels/softmax/problem.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::training {

inline constexpr const char* kOptionNames =
    "varlen window_left window_right softcap alibi sinks mask bias dropout";

inline constexpr int64_t kUnbounded = int64_t{1} << 40;  // wider than any sequence

// How many queries, or keys, each sequence has.
struct Lengths {
  View offsets;  // int32 [b + 1], when packed
  View used;     // int32 [b], when padded
  int64_t most;

  bool vary() const { return offsets.present() || used.present(); }
};

struct Dropout {
  uint64_t seed;
  uint32_t threshold;  // a weight is dropped when its 32 random bits are below this
  float boost;         // 1 / (1 - rate)
};

struct Options {
  int64_t sequences;
  Lengths queries, keys;
  bool top_left;
  int64_t left, right;  // the window; causal is a right side of 0
  double softcap_asked;
  float softcap;
  View slopes, sinks, dsinks;  // [hq]
  View mask, bias, dbias;      // [b, tq, hq, tk], with a stride of 0 where they are broadcast
  Dropout dropout;
  bool any;  // whether any of this differs from a dense call
};

inline double option_number(const attncheck_call* call, const char* name, double absent) {
  const attncheck_option* option = attncheck_find_option(call, name);
  return option != nullptr ? option->number : absent;
}

inline bool option_is(const attncheck_call* call, const char* name, const char* text) {
  const attncheck_option* option = attncheck_find_option(call, name);
  return option != nullptr && std::strcmp(option->text, text) == 0;
}

inline int64_t read_window(const attncheck_call* call, const char* side) {
  const auto width = static_cast<int64_t>(option_number(call, side, -1));
  return width < 0 ? kUnbounded : width;
}

inline Dropout read_dropout(const attncheck_call* call) {
  const double rate = option_number(call, "dropout", 0);
  return {.seed = static_cast<uint64_t>(option_number(call, "seed", 0)),
          .threshold = static_cast<uint32_t>(rate * 0x1p32),
          .boost = static_cast<float>(1 / (1 - rate))};
}

inline Options read_options(const attncheck_call* call, const Problem& problem) {
  const auto size = [&](const char* name, int64_t stored) {
    return static_cast<int64_t>(option_number(call, name, static_cast<double>(stored)));
  };
  const bool top_left = option_is(call, "causal", "top_left");
  const bool causal = top_left || option_is(call, "causal", "bottom_right");
  const double softcap = option_number(call, "softcap", 0);
  Options o{.sequences = size("b", problem.batch),
            .queries = {find_view(call, "cu_seqlens_q"), find_view(call, "seqused_q"),
                        size("tq", problem.mask.tq)},
            .keys = {find_view(call, "cu_seqlens_k"), find_view(call, "seqused_k"),
                     size("tk", problem.mask.tk)},
            .top_left = top_left,
            .left = read_window(call, "window_left"),
            .right = causal ? 0 : read_window(call, "window_right"),
            .softcap_asked = softcap,
            .softcap = static_cast<float>(softcap),
            .slopes = find_view(call, "alibi_slopes"),
            .sinks = find_view(call, "sinks"),
            .dsinks = find_view(call, "dsinks"),
            .mask = find_pairwise(call, "mask"),
            .bias = find_pairwise(call, "bias"),
            .dbias = find_pairwise(call, "dbias"),
            .dropout = read_dropout(call)};
  const bool windowed = o.left != kUnbounded || (!causal && o.right != kUnbounded);
  o.any = o.queries.vary() || o.keys.vary() || windowed || softcap > 0 || o.slopes.present() ||
          o.sinks.present() || o.mask.present() || o.bias.present() || o.dropout.threshold > 0;
  return o;
}

// NULL, or why no kernel takes these options.
inline const char* options_refusal(const Options& o) {
  for (const View* view : {&o.slopes, &o.sinks, &o.dsinks, &o.bias, &o.dbias}) {
    if (view->element == Element::kUnsupported) return "dtypes are fp32, fp16 and bf16";
  }
  if (o.softcap_asked > 0 && o.softcap == 0) return "the softcap is below the range of fp32";
  return nullptr;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::training

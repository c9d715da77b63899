// ggml adds slope · mask to each score, with a slope of 1 unless max_bias is set.
#include "kernels/ggml/mask.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace attncheck::ggml {
namespace {

constexpr Half kHidden{0xfc00};           // −∞
constexpr int64_t kExactDistance = 2048;  // fp16 holds every whole number up to it
constexpr double kLargestMask = 0x1p31;   // elements

// The queries or the keys of one sequence.
struct Tokens {
  int64_t first;
  int64_t count;
};

Tokens tokens_of(const attncheck_call* call, int64_t sequence, bool queries) {
  if (const auto* starts = attncheck_find_tensor(call, queries ? "cu_seqlens_q" : "cu_seqlens_k")) {
    const int64_t first = element<int32_t>(*starts, {sequence});
    return {first, element<int32_t>(*starts, {sequence + 1}) - first};
  }
  const DLTensor* used = attncheck_find_tensor(call, queries ? "seqused_q" : "seqused_k");
  return {0, used ? element<int32_t>(*used, {sequence}) : whole(call, queries ? "tq" : "tk")};
}

// Whether the call's slopes are those that ggml derives from a max_bias of 8.
bool has_standard_slopes(const attncheck_call* call) {
  if (dtype(call, "alibi_slopes") != std::string_view("fp32")) return false;
  const DLTensor& slopes = *attncheck_find_tensor(call, "alibi_slopes");
  const int64_t heads = whole(call, "hq");
  const int64_t n = std::bit_floor(static_cast<uint64_t>(heads));
  for (int64_t h = 0; h < heads; ++h) {
    const double slope = std::exp2(-8.0 * (h < n ? h + 1 : h - n + 0.5) / n);
    if (std::abs(element<float>(slopes, {h}) / slope - 1) > 0x1p-23) return false;
  }
  return true;
}

void fill_sequence(const attncheck_call* call, int64_t sequence, int64_t head, Half* plane,
                   int64_t row_length) {
  const Tokens queries = tokens_of(call, sequence, true);
  const Tokens keys = tokens_of(call, sequence, false);
  const DLTensor* mask = attncheck_find_tensor(call, "mask");
  const DLTensor* bias = attncheck_find_tensor(call, "bias");
  const bool alibi = text(call, "alibi") != "none";
  const int64_t shift = text(call, "causal") == "top_left" ? 0 : keys.count - queries.count;
  const int64_t left = whole(call, "window_left");
  const int64_t right = text(call, "causal") != "none" ? 0 : whole(call, "window_right");
  for (int64_t i = 0; i < queries.count; ++i) {
    Half* row = plane + (queries.first + i) * row_length + keys.first;
    const int64_t position = i + shift;
    const int64_t begin = left < 0 ? 0 : std::max<int64_t>(0, position - left);
    const int64_t end = right < 0 ? keys.count : std::min(keys.count, position + right + 1);
    for (int64_t j = begin; j < end; ++j) {
      if (mask && element<uint8_t>(*mask, {sequence, head, i, j}) == 0) continue;
      row[j] = bias    ? element<Half>(*bias, {sequence, head, i, j})
               : alibi ? host::round_to_half(static_cast<float>(-std::abs(position - j)))
                       : Half{0};
    }
  }
}

}  // namespace

const char* mask_refusal(const attncheck_call* call) {
  if (!needs_mask(call)) return nullptr;
  if (text(call, "unused") != "data") {
    return "ggml has no unused slots, only hidden keys, and those must be finite";
  }
  const bool bias = text(call, "bias") != "none";
  if (bias && dtype(call, "bias") != std::string_view("fp16")) {
    return "a bias goes into ggml's mask, which is fp16";
  }
  if (text(call, "alibi") != "none") {
    if (bias) return "ggml would multiply a bias by ALiBi's slope";
    if (!has_standard_slopes(call)) return "ggml has only ALiBi's standard slopes";
    if (std::max(whole(call, "tq"), whole(call, "tk")) > kExactDistance + 1) {
      return "ggml's fp16 mask cannot hold ALiBi's distances past 2048";
    }
  }
  double elements = 1;
  for (const int64_t size : mask_shape(call, 1)) elements *= size;
  return elements > kLargestMask ? "the adapter makes no mask of over 2^31 elements" : nullptr;
}

bool needs_mask(const attncheck_call* call) {
  const std::array options{"causal", "alibi", "mask", "bias", "varlen"};
  return std::ranges::any_of(options, [&](const char* x) { return text(call, x) != "none"; }) ||
         whole(call, "window_left") >= 0 || whole(call, "window_right") >= 0;
}

std::array<int64_t, 4> mask_shape(const attncheck_call* call, int64_t row_multiple) {
  const int64_t* q = attncheck_find_tensor(call, "q")->shape;
  bool by_sequence = text(call, "varlen") != "none";
  bool by_head = false;
  for (const char* name : {"mask", "bias"}) {
    const DLTensor* x = attncheck_find_tensor(call, name);
    by_sequence |= x != nullptr && x->shape[0] > 1;
    by_head |= x != nullptr && x->shape[1] > 1;
  }
  return {attncheck_find_tensor(call, "k")->shape[1],
          (q[1] + row_multiple - 1) / row_multiple * row_multiple, by_head ? q[2] : 1,
          by_sequence ? q[0] : 1};
}

// Packed sequences share one plane, as in llama.cpp's unified cache.
std::vector<Half> make_mask(const attncheck_call* call, const std::array<int64_t, 4>& shape) {
  const auto [keys, queries, heads, planes] = shape;
  std::vector<Half> mask(keys * queries * heads * planes, kHidden);
  const bool packed = text(call, "varlen") == "packed";
  for (int64_t sequence = 0; sequence < (packed ? whole(call, "b") : planes); ++sequence) {
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t plane = (packed ? 0 : sequence) * heads + head;
      fill_sequence(call, sequence, head, mask.data() + plane * queries * keys, keys);
    }
  }
  return mask;
}

}  // namespace attncheck::ggml

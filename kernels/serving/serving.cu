// `serving`: softmax attention with the options of docs/serving.md, written to be read.
#include <vector>

#include "kernels/device/launch.hpp"
#include "kernels/serving/attend.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace serving {

// A warp for each new token of each KV head.
ATTNCHECK_KERNEL void append_kernel(Problem p) {
  const int64_t head = block_index().x % p.hkv;
  const auto token = static_cast<int>(block_index().x / p.hkv % p.queries.most);
  const int64_t b = block_index().x / p.hkv / p.queries.most;
  const Span queries = p.queries.of(b);
  if (token >= queries.length) return;
  const Span keys = p.pages.keys(p.keys, b);
  const auto position = static_cast<int>(read_index(p.lengths_before, b) - keys.first + token);
  const Row from = queries.row(token, head);
  const Row to = p.pages.row(keys, position, head);
  for (int c = lane_index(); c < p.k_new.columns(); c += kWarpSize) {
    p.k.view.store(to, c, p.rotary.channel(p.k_new, from, c, position));
  }
  for (int c = lane_index(); c < p.v_new.columns(); c += kWarpSize) {
    p.v.view.store(to, c, p.v_new.load(from, c));
  }
}

// A warp for each query of each head.
ATTNCHECK_KERNEL void attend_kernel(Problem p) {
  const int64_t rest = block_index().x / p.hq;
  const Query query = p.query(rest / p.queries.most, static_cast<int>(rest % p.queries.most),
                              block_index().x % p.hq);
  if (query.token >= query.queries.length) return;
  Attention attention(p, query);
  if (p.indices.present()) {
    attention.add_list();
  } else {
    // No draft token stands past its index, so only the end of the window says nothing of those.
    const int64_t first = larger<int64_t>(query.begin, 0) / kWarpSize * kWarpSize;
    attention.add_range(first, p.positions.present() ? kUnbounded : query.end);
  }
  attention.finish();
}

const char* supports(const attncheck_call* call) {
  const Problem p = read_problem(call);
  if (larger(p.k.view.columns(), p.v.view.columns()) > kMaxHeadDim) return "head dims end at 576";
  if (__builtin_isinf(p.scale)) return "the scale is beyond the range of fp32";
  if (has(call, "repeated", "once")) return "a key that is listed twice counts twice";
  if (p.batch * p.hq > INT32_MAX / larger(p.queries.most, 1)) {
    return "sequences x queries x heads must be below 2^31";
  }
  return nullptr;
}

const char* forward(const attncheck_call* call) {
  if (const char* reason = supports(call)) return reason;
  const Problem p = read_problem(call);
  const int64_t tokens = p.batch * p.queries.most;
  if (tokens == 0) return nullptr;
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  if (p.k_new.present()) launch(queue, append_kernel, {.grid = {tokens * p.hkv}}, p);
  launch(queue, attend_kernel,
         {.grid = {tokens * p.hq}, .shared_bytes = Attention::shared_bytes(p)}, p);
  return queue.error;
}

}  // namespace serving

std::vector<const attncheck_kernel*> serving_kernels() {
  static const attncheck_kernel kernel{
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = "serving",
      .summary =
          "MLA, lists of keys, draft trees, fp8 and appending to a cache; a warp for each query",
      .op = "softmax_attention",
      .device = ATTNCHECK_DEVICE_NAME,
      .profile = "fp32+fp8_weights",
      .domain = "d<=576 dv<=576 repeated=no,twice",
      .options =
          "window_left window_right sinks varlen page csr kv_layout freed pool_start "
          "cache_batch_idx cache_leftpad attention_chunk tree mla topk index_block topk_length "
          "lists repeated fp8 k_scale v_scale fp8_query q_scale descales descale_block append "
          "rotary_dim rotary_interleaved",
      .deterministic = "all",
      .batch_invariant = "all",
      .bit_equal = "page varlen decode",
      .supports = serving::supports,
      .forward = serving::forward};
  return {&kernel};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

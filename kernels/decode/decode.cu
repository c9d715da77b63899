// `decode_fp32` and `decode_fp16`: softmax attention for 1 to 8 queries, without tensor cores.
// docs/bundled-kernels.md describes them.
#include <vector>

#include "kernels/decode/attend.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace decode {

Params plan(const Problem& p, Arena& arena) {
  const int splits = split_count(p);
  const int64_t parts = p.batch * p.queries.most * p.hq * splits;
  return {.problem = p,
          .splits = splits,
          .masses = arena.take<Mass>(parts),
          .outputs = arena.take<float>(parts * p.v.width)};
}

// With the first number of rows that holds all those of a KV head, or else the last.
template <class Pair, int R, int... Larger>
void launch_attend(Queue& queue, const Params& params) {
  const Problem& p = params.problem;
  if constexpr (sizeof...(Larger) > 0) {
    if (row_blocks(p, R) > 1) return launch_attend<Pair, Larger...>(queue, params);
  }
  launch(queue, attend_kernel<Pair, R>,
         {.grid = {p.batch * params.splits * p.hkv * row_blocks(p, R)},
          .threads = kThreads,
          .shared_bytes = Shared<Pair, R>::bytes(p)},
         params);
}

const char* supports(const attncheck_call* call) {
  const Problem p = read_problem(call);
  if (p.queries.most > kMaxQueries) return "decoding takes at most 8 queries";
  if (larger(p.k.width, p.v.width) > kMaxHeadDim) return "head dims end at 576";
  if (__builtin_isinf(p.scale)) return "the scale is beyond the range of fp32";
  if (p.batch * p.hq > INT32_MAX / kMaxQueries / larger(1, split_count(p))) {
    return "sequences x heads x splits must be below 2^28";
  }
  return nullptr;
}

size_t workspace_bytes(const attncheck_call* call) {
  Arena arena;
  plan(read_problem(call), arena);
  return arena.used;
}

template <class Pair>
const char* forward(const attncheck_call* call) {
  if (const char* reason = supports(call)) return reason;
  Arena arena{.base = call->workspace};
  const Params params = plan(read_problem(call), arena);
  const Problem& p = params.problem;
  const int64_t rows = p.batch * p.queries.most * p.hq;
  if (rows == 0) return nullptr;
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  if (params.splits > 0) launch_attend<Pair, 1, 4, 8>(queue, params);
  const int64_t threads = smaller<int64_t>(kCombineThreads, round_up(p.v.width, kWarpSize));
  launch(queue, combine_kernel, {.grid = {rows}, .threads = static_cast<int>(threads)}, params);
  return queue.error;
}

template <class Pair>
attncheck_kernel describe() {
  constexpr bool kHalf = std::is_same_v<Pair, HalfPair>;
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = kHalf ? "decode_fp16" : "decode_fp32",
          .summary = kHalf ? "1 to 8 queries against a KV cache, split-KV, fp16 arithmetic"
                           : "1 to 8 queries against a KV cache, split-KV, fp32 arithmetic",
          .op = "softmax_attention",
          .device = ATTNCHECK_DEVICE_NAME,
          .profile = kHalf ? "fp32+fp16_operands+cast_operands+weights+half_sums" : "fp32",
          .domain = "tq<=8 d<=576 dv<=576",
          .options =
              "window_left window_right softcap alibi sinks mask bias varlen page splits "
              "fp8 q8_0 q4_0 k_scale v_scale",
          .deterministic = "o lse",
          .batch_invariant = "o lse",
          .bit_equal = "page varlen decode",
          .supports = supports,
          .workspace_bytes = workspace_bytes,
          .forward = forward<Pair>};
}

}  // namespace decode

std::vector<const attncheck_kernel*> decode_kernels() {
  static const attncheck_kernel fp32 = decode::describe<decode::FloatPair>();
  static const attncheck_kernel fp16 = decode::describe<decode::HalfPair>();
  return {&fp32, &fp16};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

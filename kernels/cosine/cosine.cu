// `cosine`: the choice of precision, what it refuses, and its descriptor.
#include <vector>

#include "kernels/cosine/backward.hpp"
#include "kernels/cosine/forward.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace cosine {

struct Variant {
  Params (*plan)(const Problem&, Arena&);
  void (*forward)(Queue&, const Params&);
  void (*backward)(Queue&, const Params&);
};

template <class P>
constexpr Variant kVariant{plan<P>, run_forward<P>, run_backward<P>};

// A mix works in its 16-bit type. bf16 wins, because fp16 cannot hold its range.
Variant choose(const Problem& p) {
  const auto any_is = [&](Element element) {
    return p.q.element == element || p.k.element == element || p.v.element == element ||
           p.o.element == element || p.d_o.element == element;
  };
  if (any_is(Element::kBfloat16)) return kVariant<Bf16>;
  if (any_is(Element::kHalf)) return kVariant<Fp16>;
  return kVariant<Fp32>;
}

const char* supports(const attncheck_call* call) {
  const Problem p = read_problem(call);
  for (const View& view : {p.q, p.k, p.v, p.o, p.bias, p.d_o, p.dq, p.dk, p.dv, p.dbias}) {
    if (view.element == Element::kUnsupported) return "dtypes are fp32, fp16 and bf16";
  }
  for (const int head_dim : {p.q.columns(), p.v.columns()}) {
    if (head_dim < 1 || head_dim > kMaxHeadDim) return "head dims run from 1 to 128";
  }
  return nullptr;
}

size_t workspace_bytes(const attncheck_call* call) {
  const Problem problem = read_problem(call);
  Arena arena;
  choose(problem).plan(problem, arena);
  return arena.used;
}

template <auto Pass>
const char* run(const attncheck_call* call) {
  if (const char* reason = supports(call)) return reason;
  const Problem problem = read_problem(call);
  const Variant variant = choose(problem);
  Arena arena{.base = call->workspace};
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  (variant.*Pass)(queue, variant.plan(problem, arena));
  return queue.error;
}

}  // namespace cosine

std::vector<const attncheck_kernel*> cosine_kernels() {
  static const attncheck_kernel kernel{
      .version = ATTNCHECK_INTERFACE_VERSION,
      .name = "cosine",
      .summary = "cosine-similarity attention on tensor cores, fp32 as three bf16 terms",
      .op = "cosine_attention",
      .device = ATTNCHECK_DEVICE_NAME,
      .profile = "truncating_sums+weights+cast_operands",
      .domain = "d<=128 dv<=128",
      .options = "groups mask bias",
      .deterministic = "o dq dk dv dbias",
      .batch_invariant = "o dq dk dv",
      .supports = cosine::supports,
      .workspace_bytes = cosine::workspace_bytes,
      .forward = cosine::run<&cosine::Variant::forward>,
      .backward = cosine::run<&cosine::Variant::backward>};
  return {&kernel};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

// `flash` and `flash_deterministic`: the variants, the order of launches, and the descriptors.
#include <vector>

#include "kernels/softmax/deltas.hpp"
#include "kernels/softmax/flash/backward.hpp"
#include "kernels/softmax/flash/dbias.hpp"
#include "kernels/softmax/flash/forward.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace flash {

template <class... T>
struct Types {};
template <int... D>
struct HeadDims {};  // rising
template <class TypeList, class HeadDimList>
struct Variants {};

using Compiled = Variants<Types<Half, Bfloat16>, HeadDims<32, 64, 128, 256>>;
using CompiledWithOptions = Variants<Types<Half, Bfloat16>, HeadDims<128, 256>>;

template <class T, int D, class S>
void run_backward(Queue& queue, const Params& p) {
  using Tiles = BackwardTiles<T, D, S>;
  static_assert(sizeof(Tiles) <= kMaxSharedBytes);
  const Problem& problem = p.problem;
  if (!problem.d_o.present()) return;
  pack<T>(queue, problem.d_o, p.d_o);
  const DeltaParams deltas{
      .problem = problem, .o = problem.o, .d_o = p.d_o, .statistics = p.statistics};
  if constexpr (kHasOptions<S>) {
    find_deltas_and_dsinks<T>(queue, deltas, p.options);
    run_dbias<T, D>(queue, p);
  } else {
    launch_rowwise(queue, delta_kernel<T>, problem.o.rows(), deltas);
  }
  if (!problem.wants_gradients()) return;
  clear_dq(queue, p.dq_sums);
  const Grid grid{.x = p.options.sequences * problem.hkv * p.splits,
                  .y = ceil_div(larger(problem.head_dim, problem.value_dim), Tiles::kSlice)};
  if (grid.x > 0) {
    launch(queue, backward_kernel<T, D, S>,
           {.grid = grid, .threads = kThreads, .shared_bytes = sizeof(Tiles)}, p);
  }
  launch_rowwise(queue, finish_dq_kernel, problem.dq.rows(), p);
}

using Pass = void (*)(Queue&, const Params&);

// One compute type and padded head dim. All NULL when none fits.
struct Variant {
  Params (*plan)(const Problem&, const Options&, DqOrder, Arena&);
  Pass forward;
  Pass backward;
};

bool any_of_qkvo(const Problem& p, Element element) {
  return p.q.element == element || p.k.element == element || p.v.element == element ||
         p.o.element == element;
}

// bf16 wins, because fp16 cannot hold its range.
Element compute_type(const Problem& p) {
  const bool bf16 = any_of_qkvo(p, Element::kBfloat16) || p.d_o.element == Element::kBfloat16;
  return bf16 ? Element::kBfloat16 : Element::kHalf;
}

template <class S, class T, int... D>
Variant narrowest_fit(const Problem& problem) {
  const int head_dims[] = {D...};
  const Variant variants[] = {{plan<T, D>, run_forward<T, D, S>, run_backward<T, D, S>}...};
  for (size_t i = 0; i < sizeof...(D); ++i) {
    if (larger(problem.head_dim, problem.value_dim) <= head_dims[i]) return variants[i];
  }
  return {};
}

template <class S, class... T, int... D>
Variant choose_among(const Problem& problem, Variants<Types<T...>, HeadDims<D...>> /*compiled*/) {
  const Element types[] = {kElementOf<T>...};
  const Variant variants[] = {narrowest_fit<S, T, D...>(problem)...};
  for (size_t i = 0; i < sizeof...(T); ++i) {
    if (types[i] == compute_type(problem)) return variants[i];
  }
  return {};
}

Variant choose(const Problem& problem, const Options& options) {
  if (options.any) return choose_among<Sequence>(problem, CompiledWithOptions{});
  return choose_among<Dense>(problem, Compiled{});
}

const char* supports(const attncheck_call* call) {
  const Problem problem = read_problem(call);
  const Options options = read_options(call, problem);
  if (const char* reason = common_refusal(problem)) return reason;
  if (const char* reason = options_refusal(options)) return reason;
  if (larger(problem.head_dim, problem.value_dim) > 256) return "head dims end at 256";
  if (!any_of_qkvo(problem, Element::kHalf) && !any_of_qkvo(problem, Element::kBfloat16)) {
    return "one of q, k, v and o must be fp16 or bf16";
  }
  if (choose(problem, options).plan == nullptr) return "this variant is not compiled";
  return nullptr;
}

template <DqOrder Order>
size_t workspace_bytes(const attncheck_call* call) {
  if (supports(call) != nullptr) return 0;
  const Problem problem = read_problem(call);
  const Options options = read_options(call, problem);
  Arena arena;
  choose(problem, options).plan(problem, options, Order, arena);
  return arena.used;
}

template <DqOrder Order, Pass Variant::* Which>
const char* run(const attncheck_call* call) {
  if (const char* reason = supports(call)) return reason;
  const Problem problem = read_problem(call);
  const Options options = read_options(call, problem);
  const Variant variant = choose(problem, options);
  Arena arena{.base = call->workspace};
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  (variant.*Which)(queue, variant.plan(problem, options, Order, arena));
  return queue.error;
}

template <DqOrder Order>
attncheck_kernel describe(const char* name, const char* summary) {
  const bool fixed = Order == DqOrder::kFixed;
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = name,
          .summary = summary,
          .op = "softmax_attention",
          .device = ATTNCHECK_DEVICE_NAME,
          .profile = "tensor_core+cast_operands",
          .domain = "dtype=fp16,bf16 d<=256 dv<=256",
          .options = kOptionNames,
          .deterministic = fixed ? "o lse dq dk dv dbias dsinks" : "o lse dk dv dbias dsinks",
          .batch_invariant = fixed ? "o lse dq dk dv" : "o lse dk dv",
          .bit_equal = "varlen decode",
          .supports = supports,
          .workspace_bytes = workspace_bytes<Order>,
          .forward = run<Order, &Variant::forward>,
          .backward = run<Order, &Variant::backward>};
}

}  // namespace flash

std::vector<const attncheck_kernel*> flash_kernels() {
  static const attncheck_kernel atomic = flash::describe<flash::DqOrder::kAny>(
      "flash", "FlashAttention-2 style on tensor cores, dQ by atomics");
  static const attncheck_kernel ordered = flash::describe<flash::DqOrder::kFixed>(
      "flash_deterministic", "FlashAttention-2 style on tensor cores, dQ in a fixed order");
  return {&atomic, &ordered};
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

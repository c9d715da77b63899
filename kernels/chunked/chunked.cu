// The `chunk_` kernels of the linear family: the order of launches, and the descriptors.
#include <vector>

#include "kernels/chunked/key_gradients.hpp"
#include "kernels/chunked/scores.hpp"
#include "kernels/chunked/steps.hpp"
#include "kernels/chunked/sweep.hpp"
#include "kernels/chunked/value_gradients.hpp"
#include "kernels/device/launch.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

template <class Argument>
void launch_blocks(Queue& queue, void (*kernel)(Argument), Grid grid, size_t shared_bytes,
                   const Argument& argument) {
  if (grid.x == 0) return;
  launch(queue, kernel, {.grid = grid, .threads = kThreads, .shared_bytes = shared_bytes},
         argument);
}

// A block for each head of each chunk, or of each sequence, and for each slice of the values.
struct Grids {
  Grid chunks, chunk_slices, sequence_slices;
};

Grids grids_of(const Params& p) {
  const int64_t slices = ceil_div(p.v.columns(), kTile);
  return {{p.slots * p.heads}, {p.slots * p.heads, slices}, {p.sequences.count * p.heads, slices}};
}

template <int Most, int Slices>
void launch_products(Queue& queue, const Grids& grids, const Forward& forward) {
  auto scores = scores_kernel<Most, true>;
  if constexpr (Most == 1) {
    if (!forward.core.by_channel) scores = scores_kernel<Most, false>;
  }
  launch_blocks(queue, scores, grids.chunks, sizeof(ScoresMemory<Most>), forward);
  // The slices of one head are neighbours, so that they find each other's operands in the cache.
  launch_blocks(queue, sweep_kernel<Most, Slices>,
                {grids.sequence_slices.x * grids.sequence_slices.y},
                sizeof(SweepMemory<Most, Slices>), forward);
}

void run_forward(Queue& queue, const Problem& problem, Arena& arena) {
  const Params& p = problem.core;
  const Grids grids = grids_of(p);
  const Forward forward{p, take_operands(p, arena)};
  launch_blocks(queue, prepare_kernel, grids.chunks, sizeof(Stage), problem);
  if (p.terms == 1 && p.k.columns() <= 2 * kTile) {
    launch_products<1, 2>(queue, grids, forward);
  } else {
    launch_products<kMostTerms, 4>(queue, grids, forward);
  }
  if (problem.given.normalize) launch_blocks(queue, normalize_kernel, grids.chunks, 0, problem);
}

void run_backward(Queue& queue, const Problem& problem, Arena& /*arena*/) {
  const Params& p = problem.core;
  if (!p.o.gradient.present()) return;
  const Grids grids = grids_of(p);
  const size_t tiles = operand_bytes(p.terms);
  launch_blocks(queue, state_gradients_kernel, grids.sequence_slices, tiles, p);
  if (p.v.gradient.present() && !p.delta_rule) {
    launch_blocks(queue, value_gradients_kernel, grids.chunk_slices, tiles, p);
  }
  if (p.beta.gradient.present()) launch_blocks(queue, beta_gradient_kernel, grids.chunks, tiles, p);
  if (p.q.gradient.present() || p.k.gradient.present() || p.gate_gradient.present()) {
    launch_blocks(queue, key_gradients_kernel, grids.chunks, tiles + sizeof(Scratch), p);
  }
  launch_blocks(queue, finish_kernel, grids.chunks, 0, problem);
  if (problem.given.rate.present() && p.heads > 0) {
    launch(queue, parameter_gradients_kernel, {.grid = {p.heads}}, problem);
  }
}

template <Gate G>
const char* supports(const attncheck_call* call) {
  if (const char* reason = linear::common_refusal(call)) return reason;
  const Given given = read_given(call, G);
  if (smaller(given.k.columns(), given.v.columns()) < 1) return "head dims start at 1";
  if (larger(given.k.columns(), given.v.columns()) > 256) return "head dims end at 256";
  return nullptr;
}

template <Gate G>
size_t workspace_bytes(const attncheck_call* call) {
  Arena arena;
  if (supports<G>(call) == nullptr) take_operands(plan(call, G, arena).core, arena);
  return arena.used;
}

template <Gate G, void (*Pass)(Queue&, const Problem&, Arena&)>
const char* run(const attncheck_call* call) {
  if (const char* reason = supports<G>(call)) return reason;
  Arena arena{.base = call->workspace};
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  Pass(queue, plan(call, G, arena), arena);
  return queue.error;
}

// `name` is "chunk_" and the operator's.
template <Gate G>
attncheck_kernel describe(const char* name, const char* options, const char* batch_invariant,
                          const char* deterministic = nullptr) {
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = name,
          .summary = "chunks of 64 tokens on tensor cores, in a fixed order",
          .op = name + std::strlen("chunk_"),
          .device = ATTNCHECK_DEVICE_NAME,
          .profile = "tensor_core+cast_operands",
          .domain = "d<=256 dv<=256",
          .options = options,
          .deterministic = deterministic != nullptr ? deterministic : batch_invariant,
          .batch_invariant = batch_invariant,
          .bit_equal = "varlen",
          .supports = supports<G>,
          .workspace_bytes = workspace_bytes<G>,
          .forward = run<G, run_forward>,
          .backward = run<G, run_backward>};
}

}  // namespace chunked

#define ATTNCHECK_OPTIONS(more) "initial_state final_state transposed_state varlen " more
#define ATTNCHECK_RESULTS(more) "o final_state dinitial_state " more

std::vector<const attncheck_kernel*> chunked_kernels() {
  using chunked::describe;
  using chunked::Gate;
  static const attncheck_kernel all[] = {
      describe<Gate::kNone>("chunk_linear_attention", ATTNCHECK_OPTIONS("normalize"),
                            ATTNCHECK_RESULTS("dq dk dv")),
      describe<Gate::kRetention>("chunk_retention", ATTNCHECK_OPTIONS(""),
                                 ATTNCHECK_RESULTS("dq dk dv")),
      describe<Gate::kGiven>("chunk_simple_gla", ATTNCHECK_OPTIONS(""),
                             ATTNCHECK_RESULTS("dq dk dv dg")),
      describe<Gate::kGiven>("chunk_gla", ATTNCHECK_OPTIONS(""), ATTNCHECK_RESULTS("dq dk dv dg")),
      describe<Gate::kStep>("chunk_ssd", ATTNCHECK_OPTIONS(""), ATTNCHECK_RESULTS("dx ddt dB dC"),
                            ATTNCHECK_RESULTS("dx ddt dB dC dA")),
      describe<Gate::kNone>("chunk_delta_rule", ATTNCHECK_OPTIONS("l2norm beta_sigmoid"),
                            ATTNCHECK_RESULTS("dq dk dv dbeta")),
      describe<Gate::kGiven>("chunk_gated_delta_rule",
                             ATTNCHECK_OPTIONS("l2norm beta_sigmoid gate_in_kernel"),
                             ATTNCHECK_RESULTS("dq dk dv dbeta dg"),
                             ATTNCHECK_RESULTS("dq dk dv dbeta dg dA_log ddt_bias")),
      describe<Gate::kGiven>("chunk_kda", ATTNCHECK_OPTIONS("l2norm beta_sigmoid"),
                             ATTNCHECK_RESULTS("dq dk dv dbeta dg"))};
  std::vector<const attncheck_kernel*> kernels;
  for (const attncheck_kernel& kernel : all) kernels.push_back(&kernel);
  return kernels;
}

#undef ATTNCHECK_OPTIONS
#undef ATTNCHECK_RESULTS

}  // namespace attncheck::inline ATTNCHECK_TARGET

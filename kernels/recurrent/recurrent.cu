// `recurrent_*`: every operator of the linear family, token by token in fp32 arithmetic.
#include <vector>

#include "kernels/recurrent/delta.hpp"
#include "kernels/recurrent/gsa.hpp"
#include "kernels/recurrent/hgrn.hpp"
#include "kernels/recurrent/mamba.hpp"
#include "kernels/recurrent/rwkv.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

// The tensors that lie along a scan's keys, in any operator. In gsa, s does in the second scan.
const char* supports(const attncheck_call* call) {
  for (const char* name : {"k", "B", "s"}) {
    const DLTensor* keys = attncheck_find_tensor(call, name);
    if (keys != nullptr && keys->shape[keys->ndim - 1] > kMaxKeys) {
      return "a state has at most 576 rows: key channels, slots or state size";
    }
  }
  return common_refusal(call);
}

template <class Operator>
size_t workspace_bytes(const attncheck_call* call) {
  Arena arena;
  Operator::plan(call, arena);
  return arena.used;
}

template <class Operator, bool Backward>
const char* run(const attncheck_call* call) {
  Arena arena{.base = call->workspace};
  const Operator op = Operator::plan(call, arena);
  Queue queue{.stream = call->stream, .schedule = call->schedule};
  if constexpr (!Backward) {
    run_forward(queue, op);
  } else if (attncheck_find_tensor(call, "do") != nullptr) {
    run_backward(queue, op);
  }
  return queue.error;
}

struct Listing {
  const char* options = "initial_state final_state transposed_state varlen";
  const char* domain = "d<=576";
  const char* batch_invariant = "all";  // but a parameter's gradient, which sums over sequences
};

constexpr Listing kLinearAttention{
    .options = "initial_state final_state transposed_state varlen normalize"};
constexpr Listing kHgrn{.options = "initial_state final_state varlen", .domain = nullptr};
constexpr Listing kDelta{
    .options = "initial_state final_state transposed_state varlen l2norm beta_sigmoid"};
constexpr Listing kGatedDelta{
    .options =
        "initial_state final_state transposed_state varlen l2norm beta_sigmoid gate_in_kernel",
    .batch_invariant = "o final_state dq dk dv dg dbeta dinitial_state"};
constexpr Listing kRwkv6{.batch_invariant = "o final_state dr dk dv dw dinitial_state"};
constexpr Listing kGsa{.domain = "d<=576 m<=576"};
constexpr Listing kSelectiveScan{
    .options = "initial_state final_state varlen D z delta_bias delta_softplus",
    .domain = "n<=576",
    .batch_invariant = "o final_state du ddelta dB dC dz dinitial_state"};
constexpr Listing kSsd{.batch_invariant = "o final_state dx ddt dB dC dinitial_state"};

// `name` is "recurrent_" and the operator's.
template <class Operator>
constexpr attncheck_kernel list(const char* name, const Listing& listing = {}) {
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = name,
          .summary = "fp32 arithmetic, token by token, one thread for each column of the state",
          .op = name + sizeof "recurrent",
          .device = ATTNCHECK_DEVICE_NAME,
          .profile = "fp32",
          .domain = listing.domain,
          .options = listing.options,
          .deterministic = "all",
          .batch_invariant = listing.batch_invariant,
          .bit_equal = "varlen cut",
          .supports = supports,
          .workspace_bytes = workspace_bytes<Operator>,
          .forward = run<Operator, false>,
          .backward = run<Operator, true>};
}

constexpr attncheck_kernel kKernels[] = {
    list<LinearAttention>("recurrent_linear_attention", kLinearAttention),
    list<Retention>("recurrent_retention"),
    list<Gated>("recurrent_simple_gla"),
    list<Gated>("recurrent_gla"),
    list<Hgrn>("recurrent_hgrn", kHgrn),
    list<Delta>("recurrent_delta_rule", kDelta),
    list<Delta>("recurrent_gated_delta_rule", kGatedDelta),
    list<Delta>("recurrent_kda", kGatedDelta),
    list<Rwkv6>("recurrent_rwkv6", kRwkv6),
    list<Rwkv7>("recurrent_rwkv7"),
    list<Gsa>("recurrent_gsa", kGsa),
    list<SelectiveScan>("recurrent_selective_scan", kSelectiveScan),
    list<Ssd>("recurrent_ssd", kSsd),
};

}  // namespace linear::recurrent

std::vector<const attncheck_kernel*> recurrent_kernels() {
  std::vector<const attncheck_kernel*> all;
  for (const attncheck_kernel& kernel : linear::recurrent::kKernels) all.push_back(&kernel);
  return all;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

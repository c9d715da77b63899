// `pool_*`: decoding from a pool of states, in fp32, with one thread for each column of a state.
#include <vector>

#include "kernels/recurrent/sequences.hpp"
#include "kernels/states/slots.hpp"
#include "kernels/states/steps.hpp"
#include "kernels/states/threads.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace states {

inline constexpr int kMaxKeys = 256;

template <class Step>
struct PoolParams {
  Step step;
  Sequences sequences;
  SlotTable table;
  View pool;  // [slot, head, key, column]
  View o;     // [batch, token, head, column]

  ATTNCHECK_ANYWHERE int64_t items() const { return sequences.count * o.shape[2] * o.shape[3]; }
};

template <class Step>
ATTNCHECK_KERNEL void pool_kernel(const PoolParams<Step> p) {
  if (assigned_item() >= p.items()) return;
  const auto column = static_cast<int>(assigned_item() % p.o.columns());
  const int64_t head = assigned_item() / p.o.columns() % p.o.shape[2];
  const int64_t n = assigned_item() / p.o.columns() / p.o.shape[2];
  const Sequence sequence = p.sequences[n];
  if (sequence.length == 0) return;
  const int64_t start = p.table.slot(n, p.table.last_accepted(n));
  if (start == p.table.padding) return;

  float S[kMaxKeys];
  const int64_t keys = p.pool.shape[2];
  for (int i = 0; i < keys; ++i) S[i] = p.pool.load({start, head, i}, column);
  for (int64_t t = 0; t < sequence.length; ++t) {
    const Row token{sequence.batch, sequence.first + t, head};
    p.o.store(token, column, p.step(S, token, column));
    if (!p.table.has_drafts() && t + 1 < sequence.length) continue;
    const int64_t slot = p.table.has_drafts() ? p.table.slot(n, t) : start;
    if (slot == p.table.padding) continue;
    for (int i = 0; i < keys; ++i) p.pool.store({slot, head, i}, column, S[i]);
  }
}

inline const char* pool_supports(const attncheck_call* call) {
  if (!is_yes(call, "pool")) return "it needs a pool of states";
  if (find_view(call, "state_pool", state_axes(call)).shape[2] > kMaxKeys) {
    return "a state has at most 256 rows";
  }
  const auto scale = static_cast<float>(find_number(call, "scale", 1));
  return __builtin_isinf(scale) ? "the scale is beyond the range of fp32" : nullptr;
}

template <class Step>
const char* pool_forward(const attncheck_call* call) {
  const View o = find_view(call, "o", kAsGiven);
  const PoolParams<Step> p{.step = Step::read(call),
                           .sequences = read_sequences(call, o),
                           .table = read_slots(call),
                           .pool = find_view(call, "state_pool", state_axes(call)),
                           .o = o};
  return launch_items(call, pool_kernel<Step>, p.items(), p);
}

// `name` is "pool_" and the operator's.
template <class Step>
constexpr attncheck_kernel pool_listing(const char* name, const char* domain, const char* options) {
  return {.version = ATTNCHECK_INTERFACE_VERSION,
          .name = name,
          .summary = "decodes from a pool of states, in place, in fp32 arithmetic",
          .op = name + sizeof "pool",
          .device = ATTNCHECK_DEVICE_NAME,
          .profile = "fp32",
          .domain = domain,
          .options = options,
          .deterministic = "o new_state_pool",
          .batch_invariant = "o new_state_pool",
          .bit_equal = "varlen",
          .supports = pool_supports,
          .forward = pool_forward<Step>};
}

constexpr const char* kDeltaOptions =
    "pool pad_slot drafts transposed_state varlen l2norm beta_sigmoid gate_in_kernel softplus_beta";

constexpr attncheck_kernel kPoolKernels[] = {
    pool_listing<DeltaStep>("pool_gated_delta_rule", "pool=yes d<=256", kDeltaOptions),
    pool_listing<DeltaStep>("pool_kda", "pool=yes d<=256", kDeltaOptions),
    pool_listing<MambaStep>("pool_selective_scan", "pool=yes n<=256",
                            "pool pad_slot drafts varlen D z delta_bias delta_softplus"),
    pool_listing<MambaStep>(
        "pool_ssd", "pool=yes d<=256",
        "pool pad_slot drafts transposed_state varlen D z dt_bias dt_softplus")};

}  // namespace states

std::vector<const attncheck_kernel*> pool_kernels() {
  std::vector<const attncheck_kernel*> all;
  for (const attncheck_kernel& kernel : states::kPoolKernels) all.push_back(&kernel);
  return all;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

// `merge`: lse_merge in fp32, with one thread for each element of the output.
#include <cstring>
#include <vector>

#include "kernels/device/view.hpp"
#include "kernels/states/threads.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace states {

struct MergeParams {
  View o_parts;    // [row, part, head, channel]
  View lse_parts;  // [row, part, head]
  View o;          // [row, head, channel]
  View lse;        // [row, head]
  bool base_2;

  ATTNCHECK_DEVICE float part_lse(Row part) const {
    const float given = lse_parts.load(part, 0);
    return given == kInfinity ? -kInfinity : given;
  }
};

static ATTNCHECK_KERNEL void merge_kernel(const MergeParams p) {
  if (assigned_item() >= p.o.rows()) return;
  const Row element = p.o.row(assigned_item());
  const int64_t row = element.batch;
  const int64_t head = element.token;
  const auto channel = static_cast<int>(element.head);
  const int64_t parts = p.o_parts.shape[1];

  float largest = -kInfinity;
  for (int64_t i = 0; i < parts; ++i) largest = larger(largest, p.part_lse({row, i, head}));
  float total = 0;
  float sum = 0;
  for (int64_t i = 0; i < parts; ++i) {
    const float lse = p.part_lse({row, i, head});
    if (lse == -kInfinity) continue;
    const float weight = p.base_2 ? power_of_two(lse - largest) : exponential(lse - largest);
    total += weight;
    sum += weight * p.o_parts.load({row, i, head}, channel);
  }
  p.o.store(element, 0, total > 0 ? sum / total : 0);
  if (channel > 0) return;
  const float to_base = p.base_2 ? 1.44269504088896341F : 1;
  p.lse.store({row, head}, 0, largest + natural_log(total) * to_base);
}

inline const char* merge_forward(const attncheck_call* call) {
  const MergeParams p{.o_parts = find_view(call, "o_parts"),
                      .lse_parts = find_view(call, "lse_parts"),
                      .o = find_view(call, "o"),
                      .lse = find_view(call, "lse"),
                      .base_2 = std::strcmp(attncheck_find_option(call, "base")->text, "2") == 0};
  return launch_items(call, merge_kernel, p.o.rows(), p);
}

constexpr attncheck_kernel kMergeKernel{
    .version = ATTNCHECK_INTERFACE_VERSION,
    .name = "merge",
    .summary = "merges any number of parts in fp32 arithmetic, one thread for each element",
    .op = "lse_merge",
    .device = ATTNCHECK_DEVICE_NAME,
    .profile = "fp32",
    .options = "empty empty_rows",
    .conventions = "lse_empty=-inf",
    .deterministic = "all",
    .batch_invariant = "all",
    .forward = merge_forward};

}  // namespace states

std::vector<const attncheck_kernel*> merge_kernels() { return {&states::kMergeKernel}; }

}  // namespace attncheck::inline ATTNCHECK_TARGET

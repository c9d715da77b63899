// `conv1d`: causal_conv1d in fp32, with one thread for each channel of a sequence.
#include <vector>

#include "kernels/recurrent/elementwise.hpp"
#include "kernels/recurrent/sequences.hpp"
#include "kernels/states/slots.hpp"
#include "kernels/states/threads.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace states {

using namespace linear;

inline constexpr int kMaxWidth = 8;

struct ConvParams {
  View x, o;       // [batch, token, channel]
  View weight;     // [channel, width]
  View bias;       // [channel]
  View pool;       // [slot, channel, column]
  View continues;  // bool [sequence]: whether its slot holds its past
  Sequences sequences;
  SlotTable table;
  bool has_silu;

  ATTNCHECK_ANYWHERE int64_t items() const { return sequences.count * x.shape[2]; }
};

static ATTNCHECK_KERNEL void conv_kernel(const ConvParams p) {
  if (assigned_item() >= p.items()) return;
  const int64_t channel = assigned_item() % p.x.shape[2];
  const int64_t n = assigned_item() / p.x.shape[2];
  const Sequence sequence = p.sequences[n];
  if (sequence.length == 0) return;
  const int64_t slot = p.pool.present() ? p.table.slot(n, 0) : 0;
  if (p.pool.present() && slot == p.table.padding) return;

  // The last `width` inputs, the oldest first. The first token pushes window[0] out.
  float window[kMaxWidth] = {};
  const auto width = static_cast<int>(p.weight.shape[1]);
  if (p.pool.present() && (!p.continues.present() || *p.continues.address<bool>({n}))) {
    const int first = p.table.last_accepted(n);
    for (int i = 1; i < width; ++i) window[i] = p.pool.load({slot, channel, first + i - 1}, 0);
  }
  for (int64_t t = 0; t < sequence.length; ++t) {
    const Row token{sequence.batch, sequence.first + t, channel};
    for (int i = 1; i < width; ++i) window[i - 1] = window[i];
    window[width - 1] = p.x.load(token, 0);
    float sum = p.bias.present() ? p.bias.load({channel}, 0) : 0;
    for (int i = 0; i < width; ++i) sum += p.weight.load({channel, i}, 0) * window[i];
    p.o.store(token, 0, p.has_silu ? silu(sum) : sum);

    // With drafts, the state after token t starts at column t.
    if (!p.pool.present() || (!p.table.has_drafts() && t + 1 < sequence.length)) continue;
    const int64_t column = p.table.has_drafts() ? t : 0;
    for (int i = 1; i < width; ++i) p.pool.store({slot, channel, column + i - 1}, 0, window[i]);
  }
}

inline const char* conv_supports(const attncheck_call* call) {
  return find_number(call, "width", 0) > kMaxWidth ? "the width is at most 8" : nullptr;
}

inline const char* conv_forward(const attncheck_call* call) {
  const View x = find_view(call, "x", kAsGiven);
  const ConvParams p{
      .x = x,
      .o = find_view(call, "o", kAsGiven),
      .weight = find_view(call, "conv_weight", kAsGiven),
      .bias = find_view(call, "bias", kAsGiven),
      .pool = find_view(call, "state_pool", kAsGiven),
      .continues = find_view(call, "has_initial_state", kAsGiven),
      .sequences = read_sequences(call, x),
      .table = read_slots(call),
      .has_silu = std::strcmp(attncheck_find_option(call, "activation")->text, "silu") == 0};
  return launch_items(call, conv_kernel, p.items(), p);
}

constexpr attncheck_kernel kConvKernel{
    .version = ATTNCHECK_INTERFACE_VERSION,
    .name = "conv1d",
    .summary = "prefill and decoding in fp32 arithmetic, one thread for each channel",
    .op = "causal_conv1d",
    .device = ATTNCHECK_DEVICE_NAME,
    .profile = "fp32",
    .domain = "width<=8",
    .options = "bias varlen pool pad_slot drafts has_initial_state",
    .deterministic = "all",
    .batch_invariant = "all",
    .bit_equal = "varlen",
    .supports = conv_supports,
    .forward = conv_forward};

}  // namespace states

std::vector<const attncheck_kernel*> conv1d_kernels() { return {&states::kConvKernel}; }

}  // namespace attncheck::inline ATTNCHECK_TARGET

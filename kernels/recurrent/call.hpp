// Reads a call of the linear family: every tensor as four axes, its gradient, and the options.
#pragma once

#include <cstdio>
#include <cstring>

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear {

// Which of a tensor's axes stands at each of a View's. One that it lacks has length 1 and stride 0,
// so a parameter of each head can be loaded with any token's Row.
struct Axes {
  int from[4];
};

inline constexpr Axes kAsGiven{0, 1, 2, 3};
inline constexpr Axes kTransposed{0, 1, 3, 2};      // also [b, t, d] as [b, t, 1, d]
inline constexpr Axes kOfHeads{1, 2, 0, 3};         // [h] as [1, 1, h, 1]
inline constexpr Axes kOfHeadChannels{2, 3, 0, 1};  // [h, d] as [1, 1, h, d]
inline constexpr Axes kOfChannels{1, 2, 3, 0};      // [d] as [1, 1, 1, d]

// A tensor and its gradient, which for an output is the upstream one. Either may be absent.
struct Variable : View {
  View gradient;
};

inline View find_view(const attncheck_call* call, const char* name, Axes axes) {
  const View given = ATTNCHECK_TARGET::find_view(call, name);
  View view = given;
  for (int axis = 0; axis < 4; ++axis) {
    view.shape[axis] = given.shape[axes.from[axis]];
    view.stride[axis] = given.stride[axes.from[axis]];
  }
  return view;
}

inline Variable find_variable(const attncheck_call* call, const char* name, Axes axes = kAsGiven) {
  char gradient[32];
  std::snprintf(gradient, sizeof gradient, "d%s", name);
  return {find_view(call, name, axes), find_view(call, gradient, axes)};
}

inline bool is_yes(const attncheck_call* call, const char* name) {
  const attncheck_option* option = attncheck_find_option(call, name);
  return option != nullptr && std::strcmp(option->text, "yes") == 0;
}

// A dimension or a numeric option.
inline double find_number(const attncheck_call* call, const char* name, double absent) {
  const attncheck_option* option = attncheck_find_option(call, name);
  return option != nullptr ? option->number : absent;
}

// Shows a state as [sequence, head, key, value], transposed or not.
inline Axes state_axes(const attncheck_call* call) {
  return is_yes(call, "transposed_state") ? kTransposed : kAsGiven;
}

// NULL, or why no bundled kernel of the family takes the call.
inline const char* common_refusal(const attncheck_call* call) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    const attncheck_tensor& each = call->tensors[i];
    const bool index =
        std::strcmp(each.name, "cu_seqlens") == 0 || std::strcmp(each.name, "seqused") == 0;
    if (!index && element_of(each.tensor.dtype) == Element::kUnsupported) {
      return "dtypes are fp32, fp16 and bf16";
    }
  }
  const auto scale = static_cast<float>(find_number(call, "scale", 1));
  return __builtin_isinf(scale) ? "the scale is beyond the range of fp32" : nullptr;
}

}  // namespace linear
}  // namespace attncheck::inline ATTNCHECK_TARGET

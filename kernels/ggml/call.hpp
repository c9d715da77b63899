// Reads the options and the small tensors of a call in host memory.
#pragma once

#include <array>
#include <string_view>

#include "kernels/attncheck_kernel.h"
#include "kernels/device/numbers.hpp"

namespace attncheck::ggml {

inline std::string_view text(const attncheck_call* call, const char* option) {
  return attncheck_find_option(call, option)->text;
}

inline double number(const attncheck_call* call, const char* option) {
  return attncheck_find_option(call, option)->number;
}

inline int64_t whole(const attncheck_call* call, const char* option) {
  return static_cast<int64_t>(number(call, option));
}

// Empty for a tensor that the call lacks.
inline const char* dtype(const attncheck_call* call, std::string_view tensor) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    if (call->tensors[i].name == tensor) return call->tensors[i].dtype;
  }
  return "";
}

// An axis of size 1 is broadcast.
template <class Element>
Element element(const DLTensor& x, const std::array<int64_t, 4>& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < x.ndim; ++axis) {
    if (x.shape[axis] > 1) offset += index[axis] * x.strides[axis];
  }
  return static_cast<const Element*>(x.data)[offset];
}

}  // namespace attncheck::ggml

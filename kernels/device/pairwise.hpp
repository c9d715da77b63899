// A tensor with one element for each pair of a query and a key: a mask or a bias.
#pragma once

#include <utility>

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

// From the call's [b, h, tq, tk] to [b, tq, h, tk], with a stride of 0 along what it shares.
inline View find_pairwise(const attncheck_call* call, const char* name) {
  View view = find_view(call, name);
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.stride[1], view.stride[2]);
  for (int axis = 0; axis < 3; ++axis) {
    if (view.shape[axis] == 1) view.stride[axis] = 0;
  }
  return view;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

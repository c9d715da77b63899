// How kernels address a call's [b, t, h, d] tensors and its workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attncheck_kernel.h"
#include "kernels/device/arithmetic.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

enum class Element { kAbsent, kFloat, kHalf, kBfloat16, kUnsupported };

template <class T>
inline constexpr Element kElementOf = std::is_same_v<T, float>  ? Element::kFloat
                                      : std::is_same_v<T, Half> ? Element::kHalf
                                                                : Element::kBfloat16;

// One vector along the last axis.
struct Row {
  int64_t batch;
  int64_t token;
  int64_t head;
};

// A tensor of any dtype and strides. One of three axes has a last axis of length 1.
struct View {
  void* data = nullptr;
  Element element = Element::kAbsent;
  int64_t shape[4] = {};
  int64_t stride[4] = {};

  ATTNCHECK_ANYWHERE bool present() const { return element != Element::kAbsent; }
  ATTNCHECK_ANYWHERE int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  ATTNCHECK_ANYWHERE int columns() const { return static_cast<int>(shape[3]); }

  // Counts rows in [b, t, h] order.
  ATTNCHECK_DEVICE Row row(int64_t index) const {
    const int64_t outer = index / shape[2];
    return {.batch = outer / shape[1], .token = outer % shape[1], .head = index % shape[2]};
  }

  ATTNCHECK_DEVICE int64_t offset(Row row, int column) const {
    return row.batch * stride[0] + row.token * stride[1] + row.head * stride[2] +
           column * stride[3];
  }

  // For a view whose element type is known to be T.
  template <class T>
  ATTNCHECK_DEVICE T* address(Row row, int column = 0) const {
    return static_cast<T*>(data) + offset(row, column);
  }

  ATTNCHECK_DEVICE float load(Row row, int column) const {
    if (element == Element::kHalf) return to_float(*address<Half>(row, column));
    if (element == Element::kBfloat16) return to_float(*address<Bfloat16>(row, column));
    return *address<float>(row, column);
  }

  ATTNCHECK_DEVICE void store(Row row, int column, float x) const {
    if (element == Element::kHalf) {
      *address<Half>(row, column) = round_to<Half>(x);
    } else if (element == Element::kBfloat16) {
      *address<Bfloat16>(row, column) = round_to<Bfloat16>(x);
    } else {
      *address<float>(row, column) = x;
    }
  }
};

inline Element element_of(DLDataType dtype) {
  if (dtype.lanes != 1) return Element::kUnsupported;
  if (dtype.code == kDLFloat && dtype.bits == 32) return Element::kFloat;
  if (dtype.code == kDLFloat && dtype.bits == 16) return Element::kHalf;
  if (dtype.code == kDLBfloat && dtype.bits == 16) return Element::kBfloat16;
  return Element::kUnsupported;
}

inline View find_view(const attncheck_call* call, const char* name) {
  const DLTensor* tensor = attncheck_find_tensor(call, name);
  if (tensor == nullptr) return {};
  View view{.data = tensor->data, .element = element_of(tensor->dtype)};
  for (int axis = 0; axis < 4; ++axis) {
    view.shape[axis] = axis < tensor->ndim ? tensor->shape[axis] : 1;
    view.stride[axis] = axis < tensor->ndim ? tensor->strides[axis] : 0;
  }
  return view;
}

// Hands out consecutive pieces of a workspace. With no base it only measures.
struct Arena {
  void* base = nullptr;
  size_t used = 0;

  template <class T>
  T* take(int64_t count) {
    void* piece = base == nullptr ? nullptr : static_cast<char*>(base) + used;
    used += round_up(count * static_cast<int64_t>(sizeof(T)), 256);
    return static_cast<T*>(piece);
  }

  // A tensor of T with the shape of `like`, whose rows are contiguous and 16-byte aligned.
  template <class T>
  View take_like(const View& like) {
    const int64_t* shape = like.shape;
    const int64_t pitch = round_up(shape[3], 16 / sizeof(T));
    return {.data = take<T>(like.rows() * pitch),
            .element = like.present() ? kElementOf<T> : Element::kAbsent,
            .shape = {shape[0], shape[1], shape[2], shape[3]},
            .stride = {shape[2] * shape[1] * pitch, pitch, shape[1] * pitch, 1}};
  }
};

}  // namespace attncheck::inline ATTNCHECK_TARGET

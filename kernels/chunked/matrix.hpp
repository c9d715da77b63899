// A matrix in global memory, of any dtype and strides.
#pragma once

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

inline constexpr int kTile = 64;  // tokens in a chunk, and channels in a slice

// Outside its extent it reads as 0 and ignores stores. An absent tensor gives an empty one.
struct Matrix {
  void* data = nullptr;
  Element element = Element::kAbsent;
  int rows = 0;
  int columns = 0;
  int64_t corner = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  ATTNCHECK_DEVICE bool holds(int row, int column) const { return row < rows && column < columns; }

  // For an element type that is known to be T. It ignores the extent.
  template <class T>
  ATTNCHECK_DEVICE T& at(int row, int column) const {
    return static_cast<T*>(data)[corner + row * row_stride + column * column_stride];
  }

  ATTNCHECK_DEVICE float operator()(int row, int column = 0) const {
    if (!holds(row, column)) return 0;
    if (element == Element::kFloat) return at<float>(row, column);
    const uint16_t bits = at<uint16_t>(row, column);
    return element == Element::kHalf ? to_float(Half{bits}) : to_float(Bfloat16{bits});
  }

  ATTNCHECK_DEVICE void store(int row, int column, float x) const {
    if (!holds(row, column)) return;
    if (element == Element::kFloat) {
      at<float>(row, column) = x;
    } else {
      at<uint16_t>(row, column) =
          element == Element::kHalf ? round_to<Half>(x).bits : round_to<Bfloat16>(x).bits;
    }
  }

  // At most kTile rows, or columns, from `first` on.
  ATTNCHECK_DEVICE Matrix rows_from(int first) const {
    Matrix part = *this;
    part.corner += first * row_stride;
    part.rows = larger(0, smaller(kTile, rows - first));
    return part;
  }

  ATTNCHECK_DEVICE Matrix columns_from(int first) const {
    Matrix part = *this;
    part.corner += first * column_stride;
    part.columns = larger(0, smaller(kTile, columns - first));
    return part;
  }
};

// The last axis of `view` against its axis `Along`, from `first` on.
template <int Along>
ATTNCHECK_DEVICE Matrix matrix_of(const View& view, Row first, int rows) {
  return {.data = view.data,
          .element = view.element,
          .rows = view.present() ? rows : 0,
          .columns = view.columns(),
          .corner = view.offset(first, 0),
          .row_stride = view.stride[Along],
          .column_stride = view.stride[3]};
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET

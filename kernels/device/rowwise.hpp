// Kernels that treat each row of a tensor by itself, and the packing of operands.
#pragma once

#include "kernels/device/launch.hpp"
#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

inline constexpr int kRowLanes = 4;  // neighbouring threads that share a row
inline constexpr int kRowsPerBlock = 32;

// In such a kernel, the thread's row, which may lie past the last, and its first column.
ATTNCHECK_DEVICE int64_t assigned_row() {
  return block_index().x * kRowsPerBlock + thread_index() / kRowLanes;
}
ATTNCHECK_DEVICE int assigned_column() { return thread_index() % kRowLanes; }

template <class Params>
void launch_rowwise(Queue& queue, void (*kernel)(Params), int64_t rows, const Params& params) {
  if (rows == 0) return;
  launch(queue, kernel,
         {.grid = {ceil_div(rows, kRowsPerBlock)}, .threads = kRowsPerBlock * kRowLanes}, params);
}

// Zeroes the rest of the last 16 bytes of a row in the workspace, for cp_async.
template <class T>
ATTNCHECK_DEVICE void clear_padding(const View& packed, Row row) {
  T* first = packed.address<T>(row);
  for (int c = packed.columns(); c * sizeof(T) % 16 != 0; ++c) first[c] = T{};
}

struct PackParams {
  View from;
  View to;
};

template <class T>
ATTNCHECK_KERNEL void pack_kernel(const PackParams p) {
  if (assigned_row() >= p.from.rows()) return;
  const Row row = p.from.row(assigned_row());
  T* packed = p.to.address<T>(row);
  for (int c = assigned_column(); c < p.from.columns(); c += kRowLanes) {
    packed[c] = round_to<T>(p.from.load(row, c));
  }
  if (assigned_column() == 0) clear_padding<T>(p.to, row);
}

// Whether `view` holds T, in rows that are contiguous, and begin and end 16-byte aligned.
template <class T>
bool is_packed(const View& view) {
  if (view.element != kElementOf<T> || view.stride[3] != 1) return false;
  if (view.shape[3] * sizeof(T) % 16 != 0) return false;
  for (int axis = 0; axis < 3; ++axis) {
    if (view.shape[axis] > 1 && view.stride[axis] * sizeof(T) % 16 != 0) return false;
  }
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

// `view` where it is packed already, else room for a copy. The room is taken either way, because
// the workspace is sized before the addresses are known.
template <class T>
View packed_view(const View& view, Arena& arena) {
  const View copy = arena.take_like<T>(view);
  return is_packed<T>(view) ? view : copy;
}

// Fills what packed_view<T>(from) returned.
template <class T>
void pack(Queue& queue, const View& from, const View& to) {
  if (is_packed<T>(from)) return;
  launch_rowwise(queue, pack_kernel<T>, from.rows(), PackParams{.from = from, .to = to});
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

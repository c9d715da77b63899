// Swizzled tiles in shared memory, and the copy engine (TMA) that fills and drains them.
#pragma once

#include <cuda.h>  // for its types: the driver is never linked

#include "kernels/device/view.hpp"
#include "kernels/hopper/pipeline.hpp"

namespace attncheck::hopper {

inline constexpr int kTileRows = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kPanelColumns = 64;  // 128 bytes, the width of the swizzle

// Eight 16-bit elements.
struct alignas(16) Chunk {
  uint32_t pair[4];
};

// 128 rows of D elements, in panels of 64 columns. Chunk c of a panel's row r lies at c ^ (r % 8).
template <int D>
struct alignas(1024) Tile {
  static constexpr int kPanels = D / kPanelColumns;

  Chunk panel[kPanels][kTileRows][8];

  // What this lane names to `ldmatrix` or `stmatrix`, for 16 rows and the columns from 16 `step`.
  ATTNCHECK_DEVICE Chunk* lane_chunk(int first_row, int step) {
    const int row = lane_index() % kWarpRows;
    const int chunk = 2 * (step % 4) + lane_index() / kWarpRows;
    return &panel[step / 4][first_row + row][chunk ^ (row % 8)];
  }
};

// The inverse of `ldmatrix`.
ATTNCHECK_DEVICE void stmatrix(void* row, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(f.pair[0]), "r"(f.pair[1]), "r"(f.pair[2]), "r"(f.pair[3])
      : "memory");
}

// The first row of a copy.
struct Corner {
  int batch;
  int token;
  int head;
};

// By one thread. The tile's arrival ends the phase of `full`. What lies outside the tensor is 0.
template <int D>
ATTNCHECK_DEVICE void start_load(Tile<D>& tile, const CUtensorMap& map, Corner at, Barrier& full) {
  full.arrive_and_expect(sizeof(tile));
#pragma unroll
  for (int n = 0; n < Tile<D>::kPanels; ++n) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(tile.panel[n])),
        "l"(&map), "r"(n * kPanelColumns), "r"(at.token), "r"(at.head), "r"(at.batch),
        "r"(shared_address(&full))
        : "memory");
  }
}

// By a warp, for the 16 rows that it wrote. What lies outside the tensor is dropped.
template <int D>
ATTNCHECK_DEVICE void start_store(const Tile<D>& tile, int first_row, const CUtensorMap& map,
                                  Corner at) {
  fence_for_copies();
  __syncwarp();
  if (lane_index() != 0) return;
#pragma unroll
  for (int n = 0; n < Tile<D>::kPanels; ++n) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group"
        " [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
        "r"(n * kPanelColumns), "r"(at.token), "r"(at.head), "r"(at.batch),
        "r"(shared_address(tile.panel[n][first_row]))
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until the warp's stores have read their shared memory.
ATTNCHECK_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Whether the copy engine can address this tensor of 16-bit elements.
inline bool is_mappable(const View& view) {
  if (view.rows() == 0) return true;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t bytes = view.shape[axis] > 1 ? 2 * view.stride[axis] : 0;
    if (bytes < 0 || bytes % 16 != 0 || bytes >= int64_t{1} << 40) return false;
  }
  return view.stride[3] == 1 && reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

// NULL if the driver lacks it.
inline auto find_map_encoder() {
  void* entry = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &entry, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
}

// Describes a tensor that is mappable and not empty, for copies of `rows` rows of a panel.
inline bool encode_map(CUtensorMap& map, const View& view, int rows) {
  static const auto encode = find_map_encoder();
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(view.shape[axis]); };
  const auto bytes = [&](int axis) {
    return static_cast<cuuint64_t>(view.shape[axis] > 1 ? 2 * view.stride[axis] : 16);
  };
  const cuuint64_t sizes[] = {size(3), size(1), size(2), size(0)};
  const cuuint64_t strides[] = {bytes(1), bytes(2), bytes(0)};
  const cuuint32_t box[] = {kPanelColumns, static_cast<cuuint32_t>(rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return encode != nullptr && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes,
                                     strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace attncheck::hopper

// A warpgroup's asynchronous products: 64 rows in registers, times a tile in shared memory.
#pragma once

#include "kernels/hopper/tma.hpp"

namespace attncheck::hopper {

// A thread's share of 64 x N sums. Warp w of the group has the rows from 16 w, in which
// x[i] is row lane / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (lane % 4) + i % 2.
template <int N>
struct Sums {
  static constexpr int kCount = N / 2;

  float x[kCount];

  ATTNCHECK_DEVICE static constexpr int half_of(int i) { return i / 2 % 2; }
  ATTNCHECK_DEVICE static constexpr int column_of(int i) {
    return 8 * (i / 4) + i % 2;
  }  // lane 0's

  // The compiler takes a product to be done once it is started. No use of x moves across this.
  ATTNCHECK_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(x[i])::"memory");
  }

  ATTNCHECK_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = 0;
  }

  ATTNCHECK_DEVICE void scale_rows(const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] *= factor[half_of(i)];
  }
};

// The same share of 64 x K 16-bit elements, in steps of 16 columns as `mma` takes them.
template <int K>
struct Operand {
  static constexpr int kSteps = K / 16;

  Fragment step[kSteps];

  ATTNCHECK_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(step[i / 4].pair[i % 4])::"memory");
  }
};

template <class T, int N>
ATTNCHECK_DEVICE Operand<N> rounded(const Sums<N>& sums) {
  Operand<N> a;
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    a.step[i / 4].pair[i % 4] = round_to_pair<T>(sums.x[2 * i], sums.x[2 * i + 1]);
  }
  return a;
}

// A matrix descriptor counts in chunks: the start in bits 0-13, the distance between panels in
// 16-29, and that between groups of 8 rows in 32-45. Bit 62 selects the 128-byte swizzle.
template <int D>
ATTNCHECK_DEVICE uint64_t descriptor(const Tile<D>& tile, int panel, int row, int chunk) {
  constexpr uint32_t kPanelChunks = kTileRows * 8;
  constexpr uint64_t kUpperWord = 8 * 8 | 1U << 30;
  const uint32_t origin = shared_address(&tile) / sizeof(Chunk) & 0x3fff;
  return kUpperWord << 32 |
         (origin + (kPanelChunks << 16 | panel * kPanelChunks + row * 8 + chunk));
}

// An asm statement takes neither arrays nor a computed text. The sums come first among its
// operands, and `inputs` names those that follow.
// clang-format off
#define ATTNCHECK_8_SUMS(i) \
  "+f"(c.x[i]), "+f"(c.x[i + 1]), "+f"(c.x[i + 2]), "+f"(c.x[i + 3]), \
  "+f"(c.x[i + 4]), "+f"(c.x[i + 5]), "+f"(c.x[i + 6]), "+f"(c.x[i + 7])
#define ATTNCHECK_32_SUMS(i) \
  ATTNCHECK_8_SUMS(i), ATTNCHECK_8_SUMS(i + 8), ATTNCHECK_8_SUMS(i + 16), ATTNCHECK_8_SUMS(i + 24)
#define ATTNCHECK_FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ATTNCHECK_SECOND_32 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTNCHECK_WGMMA(shape, type, sums, inputs, ...) \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" sums "}, " inputs ";" \
               : __VA_ARGS__ \
               : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "l"(b), \
                 "n"(int{Add}), "n"(int{RowsAreK}))
#define ATTNCHECK_WGMMA_64(type) \
  ATTNCHECK_WGMMA("m64n64k16", type, ATTNCHECK_FIRST_32, \
                  "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", ATTNCHECK_32_SUMS(0))
#define ATTNCHECK_WGMMA_128(type) \
  ATTNCHECK_WGMMA("m64n128k16", type, ATTNCHECK_FIRST_32 ", " ATTNCHECK_SECOND_32, \
                  "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", ATTNCHECK_32_SUMS(0), ATTNCHECK_32_SUMS(32))
// clang-format on

// Starts C (64 x N) = A (64 x 16) B (16 x N), or += with Add. The tile holds B if RowsAreK, and
// else its transpose.
template <class T, bool Add, bool RowsAreK, int N>
ATTNCHECK_DEVICE void wgmma(Sums<N>& c, const Fragment& a, uint64_t b) {
  constexpr bool kHalf = std::is_same_v<T, Half>;
  if constexpr (N == 64 && kHalf) ATTNCHECK_WGMMA_64("f16");
  if constexpr (N == 64 && !kHalf) ATTNCHECK_WGMMA_64("bf16");
  if constexpr (N == 128 && kHalf) ATTNCHECK_WGMMA_128("f16");
  if constexpr (N == 128 && !kHalf) ATTNCHECK_WGMMA_128("bf16");
}

// Orders the thread's own accesses to these registers before the product.
template <int N, int K>
ATTNCHECK_DEVICE void open_product(Sums<N>& c, Operand<K>& a) {
  c.pin();
  a.pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

ATTNCHECK_DEVICE void close_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts C = A Bᵀ.
template <class T, int D>
ATTNCHECK_DEVICE void start_transposed_product(Sums<kTileRows>& c, Operand<D>& a,
                                               const Tile<D>& b) {
  open_product(c, a);
  wgmma<T, false, false>(c, a.step[0], descriptor(b, 0, 0, 0));
#pragma unroll
  for (int n = 1; n < Operand<D>::kSteps; ++n) {
    wgmma<T, true, false>(c, a.step[n], descriptor(b, n / 4, 0, 2 * (n % 4)));
  }
  close_product();
}

// Starts C += A B.
template <class T, int D>
ATTNCHECK_DEVICE void start_added_product(Sums<D>& c, Operand<kTileRows>& a, const Tile<D>& b) {
  open_product(c, a);
#pragma unroll
  for (int n = 0; n < Operand<kTileRows>::kSteps; ++n) {
    wgmma<T, true, true>(c, a.step[n], descriptor(b, 0, 16 * n, 0));
  }
  close_product();
}

// Waits for the product that writes C, after which `Later` others were started.
template <int Later, int N>
ATTNCHECK_DEVICE void finish_product(Sums<N>& c) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
  c.pin();
}

}  // namespace attncheck::hopper

// All that a kernel asks of the hardware, each with a PTX body and a body on the host executor.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/device/numbers.hpp"
#include "kernels/device/target.hpp"
#include "kernels/device/types.hpp"
#include "kernels/host/executor.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

// Blocks are one-dimensional.
ATTNCHECK_DEVICE int thread_index() {
#ifdef __CUDACC__
  return threadIdx.x;
#else
  return host::thread_index();
#endif
}

ATTNCHECK_DEVICE int lane_index() { return static_cast<unsigned>(thread_index()) % kWarpSize; }
ATTNCHECK_DEVICE int warp_index() { return static_cast<unsigned>(thread_index()) / kWarpSize; }

// The same, for a whole warp that calls it. The shuffle shows the compiler that the lanes agree, so
// that branches on the result need no code for divergence.
ATTNCHECK_DEVICE int uniform_warp_index() {
#ifdef __CUDACC__
  return __shfl_sync(0xffffffffU, warp_index(), 0);
#else
  return warp_index();
#endif
}

ATTNCHECK_DEVICE Grid block_index() {
#ifdef __CUDACC__
  return {blockIdx.x, blockIdx.y, blockIdx.z};
#else
  return host::block_index();
#endif
}

// The block's dynamic shared memory, uninitialised.
template <class Layout>
ATTNCHECK_DEVICE Layout& shared_memory() {
#ifdef __CUDACC__
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
#else
  return *static_cast<Layout*>(host::shared_memory(sizeof(Layout)));
#endif
}

// Every thread of the block must call it.
ATTNCHECK_DEVICE void block_barrier() {
#ifdef __CUDACC__
  __syncthreads();
#else
  host::block_barrier();
#endif
}

// The value of lane `lane_index() ^ mask`. Every lane of the warp must call it.
ATTNCHECK_DEVICE float shuffle_xor(float value, int mask) {
#ifdef __CUDACC__
  return __shfl_xor_sync(0xffffffffU, value, mask);
#else
  return host::shuffle_xor(value, mask);
#endif
}

// Orders the warp's accesses to shared memory. Every lane of the warp must call it.
ATTNCHECK_DEVICE void warp_barrier() {
#ifdef __CUDACC__
  __syncwarp();
#else
  host::shuffle_xor(0, 0);
#endif
}

// On global memory. Subnormal operands and results become zero.
ATTNCHECK_DEVICE void atomic_add(float* sum, float value) {
#ifdef __CUDACC__
  atomicAdd(sum, value);
#else
  const auto flush = [](float x) {
    return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x;
  };
  *sum = flush(flush(*sum) + flush(value));
#endif
}

// Four of them, on 16 aligned bytes. From sm_90 on that is one instruction.
ATTNCHECK_DEVICE void atomic_add_four(float* sums, const float (&x)[4]) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(sums), make_float4(x[0], x[1], x[2], x[3]));
#else
  for (int i = 0; i < 4; ++i) atomic_add(sums + i, x[i]);
#endif
}

// The larger, or the one that is not NaN.
ATTNCHECK_DEVICE float maximum(float a, float b) {
#ifdef __CUDACC__
  return fmaxf(a, b);
#else
  return a < b || a != a ? b : a;
#endif
}

// a b, rounded: never fused with a later addition. Host code is built with -ffp-contract=off.
ATTNCHECK_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDACC__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// a b + c, rounded once.
ATTNCHECK_DEVICE float multiply_add(float a, float b, float c) {
#ifdef __CUDACC__
  return __fmaf_rn(a, b, c);
#else
  return __builtin_fmaf(a, b, c);
#endif
}

// 2^x within 2 ulp, with subnormal results.
ATTNCHECK_DEVICE float power_of_two(float x) {
#ifdef __CUDACC__
  return exp2f(x);
#else
  return x < -151 ? 0 : __builtin_exp2f(x);  // libm is slow to report an underflow.
#endif
}

// The same in one instruction, with 0 for a result below 2^-126.
ATTNCHECK_DEVICE float flushed_power_of_two(float x) {
#ifdef __CUDACC__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
#else
  return x < -126 ? 0 : __builtin_exp2f(x);
#endif
}

// Within 1 ulp.
ATTNCHECK_DEVICE float natural_log(float x) {
#ifdef __CUDACC__
  return logf(x);
#else
  return __builtin_logf(x);
#endif
}

// T is float, Half or Bfloat16.
template <class T>
ATTNCHECK_DEVICE float to_float(T x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
#ifdef __CUDACC__
    if (std::is_same_v<T, Bfloat16>) return __uint_as_float(uint32_t{x.bits} << 16);
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    return host::widen(x);
#endif
  }
}

// To nearest, with ties to even.
template <class T>
ATTNCHECK_DEVICE T round_to(float x) {
  T rounded;
  if constexpr (std::is_same_v<T, float>) {
    rounded = x;
  } else if constexpr (std::is_same_v<T, Half>) {
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
#else
    rounded = host::round_to_half(x);
#endif
  } else {
#ifdef __CUDACC__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
#else
    rounded = host::round_to_bfloat16(x);
#endif
  }
  return rounded;
}

// Two neighbouring 16-bit elements in one register.
template <class T>
ATTNCHECK_DEVICE uint32_t round_to_pair(float low, float high) {
#ifdef __CUDACC__
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to<T>(low).bits | (uint32_t{round_to<T>(high).bits} << 16);
#endif
}

#ifdef __CUDACC__
ATTNCHECK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}
#endif

// The same address in shared memory, but the compiler no longer knows how it was made. Constants
// that are added to it then stay the offsets of instructions, and do not each take a register.
template <class T>
ATTNCHECK_DEVICE T* anchored(T* shared) {
#ifdef __CUDACC__
  uint32_t address = shared_address(shared);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
#else
  return shared;
#endif
}

// One store of two 16-bit elements, to a 4-byte aligned address in shared memory.
ATTNCHECK_DEVICE void store_pair(void* shared, uint32_t pair) {
#ifdef __CUDACC__
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(shared_address(shared)), "r"(pair) : "memory");
#else
  host::store_pair(shared, pair);
#endif
}

// Four 8x8 matrices from shared memory. Lane 8 m + r names row r of matrix m: 16 aligned bytes.
ATTNCHECK_DEVICE Fragment ldmatrix(const void* row) {
  Fragment f;
#ifdef __CUDACC__
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])
               : "r"(shared_address(row))
               : "memory");
#else
  host::ldmatrix(f, row);
#endif
  return f;
}

// The same, with each of the four matrices transposed.
ATTNCHECK_DEVICE Fragment ldmatrix_trans(const void* row) {
  Fragment f;
#ifdef __CUDACC__
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])
               : "r"(shared_address(row))
               : "memory");
#else
  host::ldmatrix_trans(f, row);
#endif
  return f;
}

// C (16x8) += A (16x16) B (16x8), across a warp. With g = lane / 4 and t = 2 (lane % 4):
//   a.pair[m] = A[g + 8 (m % 2)][t + 8 (m / 2) + {0, 1}]
//   b0 = B[t + {0, 1}][g],  b1 = B[t + 8 + {0, 1}][g]
//   c[i] = C[g + 8 (i / 2)][t + i % 2]
template <class T>
ATTNCHECK_DEVICE void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<T, Half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b0), "r"(b1));
  }
#else
  host::mma<T>(c, a, b0, b1);
#endif
}

// Starts to fill 16 bytes of shared memory: `bytes` from `global`, then zeros. Both addresses are
// 16-byte aligned.
// Unless `bytes` is 0, compute-sanitizer counts all 16 as read: they must exist and be written.
ATTNCHECK_DEVICE void cp_async(void* shared, const void* global, int bytes) {
#ifdef __CUDACC__
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
#else
  host::cp_async(shared, global, bytes);
#endif
}

// Makes a group of this thread's copies since the last commit.
ATTNCHECK_DEVICE void cp_async_commit() {
#ifdef __CUDACC__
  asm volatile("cp.async.commit_group;" ::: "memory");
#else
  host::cp_async_commit();
#endif
}

// Waits for all but this thread's newest `Pending` groups. Other threads need a barrier as well.
template <int Pending>
ATTNCHECK_DEVICE void cp_async_wait() {
#ifdef __CUDACC__
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#else
  host::cp_async_wait(Pending);
#endif
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

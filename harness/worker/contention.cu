// Competing work for a GPU.
#include "harness/worker/contention.hpp"

namespace attncheck::inline harness {
namespace {

// Blocks end at different times, so that the kernel under test gets its room piece by piece.
__global__ void churn(uint32_t* scratch, size_t words, uint32_t seed) {
  const long long end = clock64() + 100'000 + (blockIdx.x * 2654435761U + seed) % 400'000;
  uint32_t state = seed + blockIdx.x * blockDim.x + threadIdx.x;
  while (clock64() < end) {
    state = state * 1664525U + 1013904223U;
    state += atomicAdd(&scratch[state % words], 1U) & 1U;
  }
}

}  // namespace

void launch_contention(cudaStream_t stream, void* scratch, size_t bytes, int multiprocessors,
                       uint64_t seed) {
  const int blocks = multiprocessors * static_cast<int>(1 + seed % 4);
  churn<<<blocks, 256, 0, stream>>>(static_cast<uint32_t*>(scratch), bytes / sizeof(uint32_t),
                                    static_cast<uint32_t>(seed));
}

}  // namespace attncheck::inline harness

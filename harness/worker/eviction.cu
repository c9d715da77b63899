// Pushes everything else out of a GPU's L2 cache.
#include "harness/worker/eviction.hpp"

namespace attncheck::inline harness {
namespace {

constexpr unsigned kThreads = 512;

// The store never happens, but it keeps the load.
__global__ void read_all(uint4* zeros) {
  const uint4 x = zeros[size_t{blockIdx.x} * kThreads + threadIdx.x];
  if ((x.x | x.y | x.z | x.w) != 0) zeros[0] = {};
}

}  // namespace

void launch_eviction(cudaStream_t stream, void* zeros, size_t bytes) {
  read_all<<<bytes / sizeof(uint4) / kThreads, kThreads, 0, stream>>>(static_cast<uint4*>(zeros));
}

}  // namespace attncheck::inline harness

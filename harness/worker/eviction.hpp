// Pushes everything else out of a GPU's L2 cache.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace attncheck::inline harness {

// Reads a buffer of zeros. Writing one would leave dirty lines, for which the next kernel pays.
void launch_eviction(cudaStream_t stream, void* zeros, size_t bytes);

}  // namespace attncheck::inline harness

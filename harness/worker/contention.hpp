// Competing work for a GPU, which changes where and when a kernel's blocks run.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace attncheck::inline harness {

// Keeps some or all of the multiprocessors and the memory busy for a few hundred microseconds.
void launch_contention(cudaStream_t stream, void* scratch, size_t bytes, int multiprocessors,
                       uint64_t seed);

}  // namespace attncheck::inline harness

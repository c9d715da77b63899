// Launches a kernel: on a CUDA stream, or on the host executor.
#pragma once

#include <cstdint>

#include "kernels/device/target.hpp"
#include "kernels/device/types.hpp"
#include "kernels/host/executor.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

// Launches in order. After the first error, later launches do nothing.
struct Queue {
  void* stream = nullptr;
  uint64_t schedule = 0;
  const char* error = nullptr;
};

template <class Params>
void launch(Queue& queue, void (*kernel)(Params), const LaunchShape& shape, Params params) {
  if (queue.error != nullptr) return;
#ifdef __CUDACC__
  queue.error = broken_limit(shape);
  if (queue.error != nullptr) return;
  const void* entry = reinterpret_cast<const void*>(kernel);
  cudaError_t status = cudaSuccess;
  if (shape.shared_bytes > 48 * 1024) {  // More than this must be asked for.
    status = cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  static_cast<int>(shape.shared_bytes));
  }
  if (status == cudaSuccess) {
    void* arguments[] = {&params};
    status =
        cudaLaunchKernel(entry, dim3(shape.grid.x, shape.grid.y, shape.grid.z), dim3(shape.threads),
                         arguments, shape.shared_bytes, static_cast<cudaStream_t>(queue.stream));
  }
  if (status != cudaSuccess) queue.error = cudaGetErrorString(status);
#else
  queue.error = host::run_grid(shape, queue.schedule, [=] { kernel(params); });
#endif
}

}  // namespace attncheck::inline ATTNCHECK_TARGET

// The reference's GPU, through the CUDA runtime. It belongs to the runner's process, so the kernel
// under test, which runs in a worker, can neither read nor damage its memory.
#include <cuda_runtime.h>

#include <string>

#include "fixtures/errors.hpp"
#include "reference/softmax/gpu/gpu.hpp"
#include "reference/softmax/gpu/passes.hpp"

namespace attncheck {
namespace {

// The rest is left to the kernel under test.
constexpr size_t kMostBytes = size_t{3} << 30;
constexpr size_t kShareOfFree = 4;

template <class Error = GpuFault>
void check(cudaError_t status, const std::string& doing) {
  if (status != cudaSuccess) throw Error("cannot " + doing + ": " + cudaGetErrorString(status));
}

std::span<std::byte> allocate() {
  size_t available = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&available, &total), "open the GPU");
  const size_t bytes = std::min(kMostBytes, available / kShareOfFree);
  std::byte* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "get memory on the GPU");
  return {memory, bytes};
}

class CudaGpu final : public Gpu {
 public:
  // Taken when a case first needs it, and kept until the process ends.
  [[nodiscard]] std::span<std::byte> memory() const override {
    static const std::span<std::byte> memory = allocate();
    return memory;
  }

  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "compute on the GPU");
  }

  void start(const softmax::gpu::Batch& batch) override {
    const auto launch = [](auto kernel, dim3 grid, auto... arguments) {
      void* addresses[] = {&arguments...};
      check(cudaLaunchKernel(kernel, grid, dim3(softmax::gpu::kThreads), addresses),
            "launch on the GPU");
    };
    softmax::gpu::Passes(batch, launch).run();
  }
};

}  // namespace

std::unique_ptr<Gpu> open_gpu() {
  int count = 0;
  check<EnvironmentError>(cudaGetDeviceCount(&count), "open a GPU for the reference");
  return std::make_unique<CudaGpu>();
}

}  // namespace attncheck

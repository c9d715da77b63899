// Runs the GPU reference's kernels on the host executor, which orders their threads at random.
#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/host/executor.hpp"
#include "reference/softmax/gpu/gpu.hpp"

// CUDA's words. Blocks run one after another on one thread, and so can share static memory.
#define __device__
#define __global__ inline
#define __grid_constant__
#define __shared__ static thread_local
#define __syncthreads attncheck::host::block_barrier
#define threadIdx (dim3{unsigned(attncheck::host::thread_index())})
#define blockIdx as_dim3(attncheck::host::block_index())

struct dim3 {
  unsigned x, y, z;
};
static thread_local dim3 gridDim;

static dim3 as_dim3(attncheck::Grid at) { return {unsigned(at.x), unsigned(at.y), unsigned(at.z)}; }
static void atomicAdd(int* sum, int term) { *sum += term; }

#include "reference/softmax/gpu/passes.hpp"

namespace attncheck {
namespace {

class HostGpu final : public Gpu {
 public:
  HostGpu() { least_pairs = least_pairs_of_head = 0; }

  [[nodiscard]] std::span<std::byte> memory() const override { return memory_; }
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void start(const softmax::gpu::Batch& batch) override {
    const auto launch = [this](auto kernel, dim3 grid, const auto&... arguments) {
      gridDim = grid;
      const LaunchShape shape{{grid.x, grid.y, grid.z}, softmax::gpu::kThreads};
      if (const char* error = host::run_grid(shape, ++launches_, [&] { kernel(arguments...); }))
        throw GpuFault(error);
    };
    softmax::gpu::Passes(batch, launch).run();
  }

 private:
  // So little that a case needs several batches. It starts as NaN.
  mutable std::vector<std::byte> memory_{size_t{12} << 20, std::byte{0xff}};
  uint64_t launches_ = 0;
};

}  // namespace

std::unique_ptr<Gpu> open_gpu() { return std::make_unique<HostGpu>(); }

}  // namespace attncheck

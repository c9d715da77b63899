// A GPU that does the softmax reference's work on pairs of queries and keys.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>

namespace attncheck {

namespace softmax::gpu {
struct Batch;
}

// The GPU reported an error, or gave other results than the CPU.
struct GpuFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The two agree on the values that were compared, but not on a bound.
struct OtherBound : GpuFault {
  using GpuFault::GpuFault;
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  // All that the reference may use, aligned to 256 bytes.
  [[nodiscard]] virtual std::span<std::byte> memory() const = 0;
  // In either direction, after all that was started before.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void start(const softmax::gpu::Batch& batch) = 0;

  std::mutex turn;  // held while a thread uses the memory
  // A case with fewer pairs stays on the CPU, and so does one with fewer for each KV head of each
  // sequence, since each of those is copied by itself.
  double least_pairs = 1 << 22;
  double least_pairs_of_head = 1 << 14;
};

// Throws EnvironmentError if there is none, or if this build has no CUDA code.
std::unique_ptr<Gpu> open_gpu();

}  // namespace attncheck

// A GPU as a worker's device.
#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <cstring>
#include <vector>

#include "fixtures/errors.hpp"
#include "harness/worker/contention.hpp"
#include "harness/worker/cuda_error.hpp"
#include "harness/worker/device.hpp"

namespace attncheck::inline harness {
namespace {

using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

void check_allocation(cudaError_t error) {
  if (error != cudaErrorMemoryAllocation) return check_own(error, "allocate memory");
  cudaGetLastError();
  throw std::bad_alloc();
}

Stream make_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  check_own(cudaStreamCreateWithFlags(&stream, flags), "make a stream");
  return {stream, cudaStreamDestroy};
}

std::string version_text(cudaError_t (*get)(int*)) {
  int version = 0;
  check_own(get(&version), "read a version");
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::shared_ptr<std::byte> device_memory(size_t bytes) {
  void* memory = nullptr;
  check_allocation(cudaMalloc(&memory, std::max<size_t>(bytes, 1)));
  return {static_cast<std::byte*>(memory), cudaFree};
}

class CudaDevice final : public Device {
 public:
  CudaDevice() { check_own(cudaGetDeviceProperties(&properties_, 0), "query the GPU"); }

  [[nodiscard]] std::string name() const override { return properties_.name; }
  [[nodiscard]] bool is_host() const override { return false; }
  [[nodiscard]] void* stream() const override { return stream_; }

  void choose_stream(bool blocking) override {
    // A call that ended early may have left a fill on it.
    check_own(cudaStreamSynchronize(stream_), "wait for its stream");
    stream_ = blocking ? blocking_.get() : independent_.get();
  }

  [[nodiscard]] std::map<std::string, std::string> versions() const override {
    return {{"cuda_driver", version_text(cudaDriverGetVersion)},
            {"cuda_runtime", version_text(cudaRuntimeGetVersion)},
            {"compute_capability", fmt::format("{}.{}", properties_.major, properties_.minor)}};
  }

  // cudaMalloc and cudaFree take longer than a small case, so blocks of two sizes are kept.
  std::shared_ptr<std::byte> allocate(size_t bytes, bool exact) override {
    constexpr size_t kSmallBlock = 32 << 20;
    constexpr size_t kLargeBlock = 256 << 20;
    if (exact || bytes > kLargeBlock) return device_memory(bytes);
    const size_t size = bytes > kSmallBlock ? kLargeBlock : kSmallBlock;
    for (const auto& block : blocks_[size]) {
      if (block.use_count() == 1) return block;
    }
    return blocks_[size].emplace_back(device_memory(size));
  }

  // A memset is a launch, which waits for the GPU to turn from another worker. A copy does not.
  void fill(std::byte* memory, uint8_t byte, size_t bytes) override {
    constexpr size_t kCopiedBytes = 4 << 20;
    if (bytes > kCopiedBytes) {
      return check_own(cudaMemsetAsync(memory, byte, bytes, stream_), "fill memory");
    }
    std::shared_ptr<void>& source = fillings_[byte];
    if (!source) {
      void* pinned = nullptr;
      check_allocation(cudaMallocHost(&pinned, kCopiedBytes));
      source = {std::memset(pinned, byte, kCopiedBytes), cudaFreeHost};
    }
    check_own(cudaMemcpyAsync(memory, source.get(), bytes, cudaMemcpyHostToDevice, stream_),
              "fill memory");
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    check_own(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy a tensor");
    check_own(cudaStreamSynchronize(stream_), "copy a tensor");
  }

  void contend(uint64_t seed) override {
    constexpr size_t kScratchBytes = 64 << 20;  // more than any L2 cache holds
    if (!scratch_) scratch_ = device_memory(kScratchBytes);
    launch_contention(rival_.get(), scratch_.get(), kScratchBytes, properties_.multiProcessorCount,
                      seed);
    check_own(cudaGetLastError(), "launch its competing kernel");
  }

  std::string synchronise() override { return await_kernel(); }

  [[nodiscard]] bool can_capture() const override { return true; }

  Replay capture(const std::function<void()>& launches) override {
    const auto check = [](cudaError_t error) {
      if (error != cudaSuccess) throw DeviceFault(cudaGetErrorString(error));
    };
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    launches();
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream_, &graph));
    const std::shared_ptr<CUgraph_st> recorded(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    return [this, kept = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      const cudaError_t error = cudaGraphLaunch(kept.get(), stream_);
      return std::string(error == cudaSuccess ? "" : cudaGetErrorString(error));
    };
  }

  std::unique_ptr<Meter> meter(bool /*cpu_time*/) override { return cuda_meter(*this); }

 private:
  cudaDeviceProp properties_{};
  Stream independent_ = make_stream(cudaStreamNonBlocking);
  Stream blocking_ = make_stream(cudaStreamDefault);
  cudaStream_t stream_ = independent_.get();
  Stream rival_ = make_stream(cudaStreamNonBlocking);
  std::map<size_t, std::vector<std::shared_ptr<std::byte>>> blocks_;  // by size
  std::shared_ptr<std::byte> scratch_;
  std::map<uint8_t, std::shared_ptr<void>> fillings_;
};

}  // namespace

std::unique_ptr<Device> open_cuda() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess && !gpu_is_installed()) return nullptr;
  try {
    check_own(error, "count the GPUs");
    return std::make_unique<CudaDevice>();
  } catch (const std::runtime_error& fault) {
    throw EnvironmentError(
        fmt::format("this machine has a GPU that cannot be used: {}; --device host runs without it",
                    fault.what()));
  }
}

}  // namespace attncheck::inline harness

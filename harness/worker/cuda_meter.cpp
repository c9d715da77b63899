// A GPU's events as a clock, and its free memory.
#include <algorithm>
#include <thread>

#include "harness/timing_method.hpp"
#include "harness/worker/cuda_error.hpp"
#include "harness/worker/device.hpp"
#include "harness/worker/eviction.hpp"

namespace attncheck::inline harness {
namespace {

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

void check(cudaError_t error) { check_own(error, "measure the kernel"); }

double free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return double(free);
}

class CudaMeter final : public Meter {
 public:
  explicit CudaMeter(Device& device) : stream_(static_cast<cudaStream_t>(device.stream())) {
    int cache = 0;
    check(cudaDeviceGetAttribute(&cache, cudaDevAttrL2CacheSize, 0));
    zero_bytes_ = std::max(kTiming.flushed_caches * size_t(cache), kTiming.least_flushed_bytes);
    zeros_ = device.allocate(zero_bytes_, true);
    device.fill(zeros_.get(), 0, zero_bytes_);
    while (events_.size() < size_t{2} * kTiming.most_repeats) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreate(&event));
      events_.emplace_back(event, cudaEventDestroy);
    }
  }

  void flush() override {
    launch_eviction(stream_, zeros_.get(), zero_bytes_);
    check_own(cudaGetLastError(), "launch the kernel that empties the L2 cache");
  }

  void mark() override { check(cudaEventRecord(events_.at(marks_++).get(), stream_)); }

  std::vector<double> take_spans() override {
    check(cudaEventSynchronize(events_.at(marks_ - 1).get()));
    std::vector<double> seconds;
    for (size_t i = 1; i < marks_; i += 2) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events_[i - 1].get(), events_[i].get()));
      seconds.push_back(1e-3 * milliseconds);
    }
    marks_ = 0;
    return seconds;
  }

  // The pool of cudaMallocAsync keeps a high-water mark. cudaMalloc shows only while it lasts.
  double allocated_by(const std::function<void()>& work) override {
    cudaMemPool_t pool = nullptr;
    uint64_t pooled = 0;
    int has_pool = 0;
    check(cudaDeviceGetAttribute(&has_pool, cudaDevAttrMemoryPoolsSupported, 0));
    if (has_pool != 0) {
      check(cudaDeviceGetMemPool(&pool, 0));
      check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrUsedMemHigh, &pooled));
    }
    const double before = free_bytes();
    double least = before;
    {
      const std::jthread watcher([&](const std::stop_token& stop) {
        // An exception here would end the process. The calls after `work` meet the same error.
        size_t free = 0;
        size_t total = 0;
        while (!stop.stop_requested() && cudaMemGetInfo(&free, &total) == cudaSuccess) {
          least = std::min(least, double(free));
        }
      });
      work();
    }
    if (has_pool != 0) check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemHigh, &pooled));
    return pooled > 0 ? double(pooled) : before - std::min(least, free_bytes());
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
  }

 private:
  cudaStream_t stream_;
  size_t zero_bytes_;
  std::shared_ptr<std::byte> zeros_;
  std::vector<Event> events_;
  size_t marks_ = 0;
};

}  // namespace

std::unique_ptr<Meter> cuda_meter(Device& device) { return std::make_unique<CudaMeter>(device); }

}  // namespace attncheck::inline harness

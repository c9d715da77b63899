// Warms a kernel up, and repeats it between marks of the device's clock.
#include "harness/worker/stopwatch.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "harness/timing_method.hpp"

namespace attncheck::inline harness {
namespace {

constexpr double kOwnHeap = 0x1p20;  // bytes: more than the worker itself holds

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Stopwatch {
 public:
  Stopwatch(const TimedCall& timed, Device& device)
      : timed_(timed), device_(device), meter_(device.meter(timed.cpu_time)) {}

  [[nodiscard]] const char* clock() const {
    if (device_.is_host()) return timed_.cpu_time ? "cpu" : "host";
    return waits_ ? "host" : "device";
  }

  // `held` is the bytes of the workspace, and those that the kernel allocated.
  nlohmann::json time(bool backward) {
    // The least of a few: other processes can only add to each figure.
    double allocated = HUGE_VAL;
    double issuing = HUGE_VAL;
    double outlasting = HUGE_VAL;
    double once = HUGE_VAL;
    flushes_ = 1;
    for (int probe = 0; probe < kTiming.probes && (probe == 0 || once < kTiming.long_probe);
         ++probe) {
      allocated = std::min(allocated, meter_->allocated_by([&] { repeat(backward, 1, true); }));
      const double start = now();
      issue(backward, false);
      issuing = std::min(issuing, now() - start);
      const double own = meter_->take_spans()[0];
      const double through = now();
      await_launches(device_);
      outlasting = std::min(outlasting, now() - through - own * kTiming.clock_error);
      once = std::min(once, now() - start);
    }
    // Its work goes on after the stream's has ended, where events would miss it.
    waits_ |= outlasting > kTiming.idle_wait;
    // A short kernel must be in the queue before the device gets to it.
    if (issuing > once * kTiming.slow_launch) {
      flushes_ = std::min(int(issuing / kTiming.flush_seconds) + 1, kTiming.most_flushes);
    }
    const int count = int(std::min<double>(timed_.seconds / once, kTiming.most_repeats));
    for (const double warm = now() + timed_.seconds * kTiming.warm_up;
         count >= 2 && now() < warm;) {
      repeat(backward, count / kTiming.warm_up_batches + 1, waits_);
    }
    // What it kept from its first call shows in no later rise.
    const double kept = meter_->in_use() - double(timed_.call.workspace_bytes);
    return {
        {"seconds", repeat(backward, std::max(count, kTiming.least_repeats), waits_)},
        {"held", double(timed_.call.workspace_bytes) + allocated + (kept > kOwnHeap ? kept : 0)}};
  }

  // 0 where the device has no room for it.
  double copy_bandwidth() try {
    const size_t bytes = device_.is_host() ? kTiming.host_copy_bytes : kTiming.gpu_copy_bytes;
    const auto buffer = device_.allocate(2 * bytes, true);
    device_.fill(buffer.get(), 0x5a, 2 * bytes);
    for (int i = 0; i < kTiming.least_repeats; ++i) {
      meter_->mark();
      meter_->copy(buffer.get(), buffer.get() + bytes, bytes);
      meter_->mark();
    }
    auto seconds = meter_->take_spans();
    std::ranges::sort(seconds);
    return 2 * double(bytes) / seconds[kTiming.least_repeats / 2];
  } catch (const std::bad_alloc&) {
    return 0;
  }

 private:
  // With `waiting`, the whole device is idle at each mark.
  void issue(bool backward, bool waiting) {
    for (const auto& output : timed_.outputs) {
      device_.fill(output.data(), timed_.fill, output.size());
    }
    const attncheck_call& call = timed_.call;
    device_.fill(static_cast<std::byte*>(call.workspace), timed_.fill, call.workspace_bytes);
    if (backward) {
      if (waiting) await_launches(device_);
      launch(timed_.forward, call, device_);
    }
    for (int i = 0; i < flushes_; ++i) meter_->flush();
    if (waiting) await_launches(device_);
    meter_->mark();
    launch(backward ? timed_.backward : timed_.forward, call, device_);
    if (waiting) await_launches(device_);
    meter_->mark();
  }

  std::vector<double> repeat(bool backward, int count, bool waiting) {
    for (int i = 0; i < count; ++i) issue(backward, waiting);
    await_launches(device_);
    return meter_->take_spans();
  }

  const TimedCall& timed_;
  Device& device_;
  std::unique_ptr<Meter> meter_;
  int flushes_ = 1;
  bool waits_ = false;
};

}  // namespace

nlohmann::json time_call(const TimedCall& timed, Device& device) {
  Stopwatch watch(timed, device);
  nlohmann::json times{{"copy_bandwidth", timed.copy ? watch.copy_bandwidth() : 0}};
  times["forward"] = watch.time(false);
  if (timed.backward != nullptr) times["backward"] = watch.time(true);
  times["clock"] = watch.clock();
  return times;
}

}  // namespace attncheck::inline harness

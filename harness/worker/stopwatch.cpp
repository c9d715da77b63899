// Warms a kernel up, and repeats it between marks of the device's clock.
#include "harness/worker/stopwatch.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "harness/worker/kernel_call.hpp"

namespace attncheck::inline harness {
namespace {

constexpr int kLeastRepeats = 5;
constexpr int kProbes = 3;
constexpr double kLongProbe = 0.5;      // seconds, beside which noise is nothing
constexpr double kIdleWait = 3e-5;      // more than waiting for an idle device takes
constexpr double kFlushSeconds = 4e-5;  // less than a flush takes the device
constexpr double kMostFlushes = 50;
constexpr double kOwnHeap = 0x1p20;  // bytes: more than the worker itself holds

struct LaunchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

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

  Times::Pass time(bool backward) {
    // The least of a few: other processes can only add to each figure.
    double allocated = HUGE_VAL;
    double issuing = HUGE_VAL;
    double outlasting = HUGE_VAL;
    double once = HUGE_VAL;
    flushes_ = 1;
    for (int probe = 0; probe < kProbes && (probe == 0 || once < kLongProbe); ++probe) {
      allocated = std::min(allocated, meter_->allocated_by([&] { repeat(backward, 1, true); }));
      const double start = now();
      issue(backward, false);
      issuing = std::min(issuing, now() - start);
      const double own = meter_->take_marks()[1];
      const double through = now();
      wait();
      outlasting = std::min(outlasting, now() - through - own / 20);
      once = std::min(once, now() - start);
    }
    // Its work goes on after the stream's has ended, where events would miss it.
    waits_ |= outlasting > kIdleWait;
    // A short kernel must be in the queue before the device gets to it.
    if (issuing > once / 4) flushes_ = int(std::min(issuing / kFlushSeconds + 1, kMostFlushes));
    const int count = int(std::min<double>(timed_.seconds / once, kMostRepeats));
    for (const double warm = now() + timed_.seconds / 2; count >= 2 && now() < warm;) {
      repeat(backward, count / 8 + 1, waits_);
    }
    // What it kept from its first call shows in no later rise.
    const double kept = meter_->in_use() - double(timed_.call.workspace_bytes);
    return {.seconds = repeat(backward, std::max(count, kLeastRepeats), waits_),
            .held = double(timed_.call.workspace_bytes) + allocated + (kept > kOwnHeap ? kept : 0)};
  }

  // 0 where the device has no room for it.
  double copy_bandwidth() try {
    const size_t bytes = size_t{device_.is_host() ? 64U : 1024U} << 20;
    const auto buffer = device_.allocate(2 * bytes, true);
    device_.fill(buffer.get(), 0x5a, 2 * bytes);
    for (int i = 0; i < kLeastRepeats; ++i) {
      meter_->mark();
      meter_->copy(buffer.get(), buffer.get() + bytes, bytes);
      meter_->mark();
    }
    auto seconds = read();
    std::ranges::sort(seconds);
    return 2 * double(bytes) / seconds[kLeastRepeats / 2];
  } catch (const std::bad_alloc&) {
    return 0;
  }

 private:
  void wait() {
    if (const std::string error = device_.synchronise(); !error.empty()) throw LaunchError(error);
  }

  void launch(decltype(attncheck_kernel::forward) pass) {
    const char* error = call_kernel(pass, timed_.call);
    if (error == nullptr) return;
    const std::string kept = error;
    device_.synchronise();
    throw LaunchError(kept);
  }

  // With `waiting`, the whole device is idle at each mark.
  void issue(bool backward, bool waiting) {
    for (const auto& output : timed_.outputs) {
      device_.fill(output.data(), timed_.fill, output.size());
    }
    const attncheck_call& call = timed_.call;
    device_.fill(static_cast<std::byte*>(call.workspace), timed_.fill, call.workspace_bytes);
    if (backward) {
      if (waiting) wait();
      launch(timed_.forward);
    }
    for (int i = 0; i < flushes_; ++i) meter_->flush();
    if (waiting) wait();
    meter_->mark();
    launch(backward ? timed_.backward : timed_.forward);
    if (waiting) wait();
    meter_->mark();
  }

  // The seconds within each pair of marks.
  std::vector<double> read() {
    const auto marks = meter_->take_marks();
    wait();
    std::vector<double> seconds(marks.size() / 2);
    for (size_t i = 0; i < seconds.size(); ++i) seconds[i] = marks[2 * i + 1] - marks[2 * i];
    return seconds;
  }

  std::vector<double> repeat(bool backward, int count, bool waiting) {
    for (int i = 0; i < count; ++i) issue(backward, waiting);
    return read();
  }

  const TimedCall& timed_;
  Device& device_;
  std::unique_ptr<Meter> meter_;
  int flushes_ = 1;
  bool waits_ = false;
};

}  // namespace

Times time_call(const TimedCall& timed, Device& device) try {
  Stopwatch watch(timed, device);
  Times times{.copy_bandwidth = timed.copy ? watch.copy_bandwidth() : 0};
  times.passes["forward"] = watch.time(false);
  if (timed.backward != nullptr) times.passes["backward"] = watch.time(true);
  times.clock = watch.clock();
  return times;
} catch (const LaunchError& error) {
  return {.error = error.what()};
}

}  // namespace attncheck::inline harness

// Notices when a call is compiling GPU code, so that the wait is not taken for a hang. CUDA loads a
// kernel at its first launch, and only then does the driver compile its PTX. Any call may be the
// first to launch some kernel, so no warm-up at the worker's start could do that work.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace attncheck::inline harness {

// At most one in a process. It samples with SIGPROF, and only where a compiler has been loaded.
class CompilerWatch {
 public:
  // Another thread calls `on_compiling` several times a second while a compiler runs.
  explicit CompilerWatch(std::function<void()> on_compiling);

  void begin_call() { began_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  void watch(const std::stop_token& stop) const;

  std::function<void()> on_compiling_;
  std::atomic<Clock::time_point> began_ = Clock::now();
  std::jthread thread_;
};

}  // namespace attncheck::inline harness

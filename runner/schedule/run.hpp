// One kernel's way through its cases: which comes next, its workers, and its results so far.
#pragma once

#include <atomic>
#include <chrono>

#include "properties/call_times.hpp"
#include "runner/schedule/case_order.hpp"

namespace attncheck::inline runner {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Run {
 public:
  explicit Run(const Task& task)
      : kernel(task.kernel),
        plan(task.plan),
        observer(task.observer),
        order(kernel, plan),
        next(plan.shard) {}

  const Kernel& kernel;
  const Plan& plan;
  const Observer& observer;
  const CaseOrder order;
  const std::shared_ptr<CallTimes> times = std::make_shared<CallTimes>();
  std::shared_ptr<WorkerPool> pool;  // for its next cases; those under way keep the one they have
  int workers = 0;                   // the size of that
  std::exception_ptr error;          // what kept it from ending
  int64_t next;                      // the index of the first case that no thread has taken
  bool late = false;                 // its time is up
  double busy = 0;                   // seconds that threads have spent on it
  double seconds = 0;                // its part of the wall time, once its cases have ended
  std::atomic<bool> stopped = false;

  [[nodiscard]] bool has_next() const {
    return !stopped && next < (late ? std::ssize(plan.given) : order.end());
  }

  // The cases that still wait for a worker end there.
  void stop();
  // Returns the pool that it had.
  std::shared_ptr<WorkerPool> resize(int size);
  // Takes the results in the order of their cases.
  void deliver(Result result, std::shared_ptr<History> history, double elapsed);
  // Shrinks its failures, and tells the observer.
  Summary conclude();

 private:
  // Failures that look alike, before they are shrunk.
  struct Group {
    Result first;
    std::shared_ptr<History> history;
    int64_t cases = 1;
  };

  void note_omissions();
  void report_failures();

  std::vector<std::weak_ptr<WorkerPool>> pools_;
  std::vector<Group> groups_;
  Summary summary_;
};

}  // namespace attncheck::inline runner

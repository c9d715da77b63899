// One kernel's way through its cases: which comes next, its workers, and its results so far.
#pragma once

#include <atomic>
#include <chrono>

#include "properties/call_times.hpp"
#include "runner/schedule/known_faults.hpp"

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
  // Replaced whenever a fault is found. A case keeps those that it was drawn under.
  std::shared_ptr<const KnownFaults> steering = std::make_shared<KnownFaults>();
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
  // Takes the results in the order of their cases. Returns whether this one shows a new fault,
  // which `diagnose` must then be given before the next result comes.
  bool deliver(Result& result, double elapsed);
  // It takes seconds, and other threads may check cases meanwhile.
  void diagnose(const Result& result, const History* history);
  // Steers later cases by what `diagnose` found, or ends the run.
  void go_on(const Result& result);
  // Explains its faults, and tells the observer.
  Summary conclude();
  // The part of that which a run still owes after an error.
  void report_failures();

 private:
  [[nodiscard]] bool may_end_early() const;
  [[nodiscard]] bool is_overdue() const;
  void end_if_due();
  void note_early_end(int64_t done, const char* cause);
  [[nodiscard]] double seconds_to_shrink() const;
  [[nodiscard]] Setting setting() const;
  void count_failure(const Result& result);
  void note_omissions();
  void note_layers();

  std::vector<std::weak_ptr<WorkerPool>> pools_;
  KnownFaults faults_;
  double elapsed_ = 0;    // its part of the wall time so far
  double shrinking_ = 0;  // seconds so far
  Summary summary_;
};

}  // namespace attncheck::inline runner

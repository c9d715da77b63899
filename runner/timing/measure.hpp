// Checks and times kernels at one case, whose inputs and reference they share.
#pragma once

#include <memory>

#include "properties/trial.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck::inline runner {

struct MeasureOptions {
  Execution execution;      // its timeout is for one call, however large
  double seconds = 0.1;     // of repeats, for each pass; there are at least five
  double memory_limit = 0;  // in bytes: a greater peak is out of memory. 0: only the device's own
  bool check_all = false;   // compare every element, and no sample
  // On the host, a repeat counts as no longer than its CPU time, which other processes do not add
  // to.
  bool cpu_time = false;
  double budget = 8e9;  // of Operator::work, for the reference of a sample
};

// Throws UsageError.
void require_timeable(const Case& c);

class Workload {
 public:
  // Makes nothing until a kernel needs it. Throws UsageError for a case that cannot be timed.
  Workload(const Case& c, const MeasureOptions& options);
  ~Workload();

  // One round. The first for a pool checks a plain call before any is timed, and every round judges
  // what its last timed call left. `pool` runs `kernel.command`, and is best kept from case to
  // case.
  Measurement measure(const Kernel& kernel, WorkerPool& pool, bool with_copy_bandwidth = false);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace attncheck::inline runner

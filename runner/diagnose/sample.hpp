// One call of a kernel, kept so that many references can be held against it.
#pragma once

#include "properties/trial.hpp"

namespace attncheck::inline runner {

struct Sample {
  Case c;
  Arrays inputs;       // empty before the call: those of the case
  Outputs outputs;     // empty unless the kernel ran
  std::string status;  // of the worker's reply
  double seconds = 0;

  [[nodiscard]] bool ran() const { return status == "ok"; }
};

// Takes samples of one kernel. Several threads may use it at once.
struct Sampler {
  const Kernel& kernel;
  WorkerPool& pool;
  Execution execution;

  // Whether the case is consistent, and within what is known of the kernel's limits.
  [[nodiscard]] bool is_open(const Case& c) const;
  // Only the values count: what else the call did wrong, such as changing an input, is ignored.
  [[nodiscard]] Sample take(Sample planned) const;
  [[nodiscard]] Sample take(const Case& c) const { return take(Sample{.c = c}); }
  // The right values for the sample's inputs in that case, without their bounds.
  [[nodiscard]] Expectations right_values(const Sample& sample, const Case& c) const;
};

// The RMS of the error over that of the right values, so 1 for zeros. Infinite for a NaN.
double distance(const Array& got, const Array& right);

}  // namespace attncheck::inline runner

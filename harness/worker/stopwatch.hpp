// Times a kernel of the C interface. docs/bench.md gives the method.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "harness/worker/device.hpp"
#include "kernels/attncheck_kernel.h"

namespace attncheck::inline harness {

struct TimedCall {
  attncheck_call call;
  decltype(attncheck_kernel::forward) forward;
  decltype(attncheck_kernel::backward) backward;  // may be null
  uint8_t fill;  // which the outputs and the workspace hold before each repeat
  std::vector<std::span<std::byte>> outputs;
  double seconds;  // of repeats, for each pass
  bool cpu_time;   // see host_meter
  bool copy;       // whether to measure the device's copy bandwidth too
};

struct Times {
  struct Pass {
    std::vector<double> seconds;
    double held = 0;  // bytes of workspace, and those that the kernel allocated
  };

  std::optional<std::string> error;
  std::map<std::string, Pass> passes;  // "forward" and "backward"
  std::string clock;
  double copy_bandwidth = 0;
};

// Afterwards the tensors hold what the last repeat left.
Times time_call(const TimedCall& timed, Device& device);

}  // namespace attncheck::inline harness

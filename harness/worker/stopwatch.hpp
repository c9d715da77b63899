// Times a kernel of the C interface. docs/bench.md gives the method.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <vector>

#include "harness/worker/kernel_call.hpp"

namespace attncheck::inline harness {

struct TimedCall {
  attncheck_call call;
  Pass forward;
  Pass backward;  // may be null
  uint8_t fill;   // which the outputs and the workspace hold before each repeat
  std::vector<std::span<std::byte>> outputs;
  double seconds;  // of repeats, for each pass
  bool cpu_time;   // see host_meter
  bool copy;       // whether to measure the device's copy bandwidth too
};

// Gives the `timing` of the reply, and leaves the last repeat's results. Throws as `launch` does.
nlohmann::json time_call(const TimedCall& timed, Device& device);

}  // namespace attncheck::inline harness

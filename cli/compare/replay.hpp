// Runs a kernel on saved inputs, and slices them down while it still fails.
#pragma once

#include "cli/compare/saved_call.hpp"
#include "runner/diagnose/triage.hpp"

namespace attncheck {

struct Replayed {
  Dump dump;  // with the kernel's outputs, if it gave any
  Result result;
  std::map<std::string, int64_t> start;  // of each dimension, in the inputs that it was cut from
};

// One call in a worker of that pool, judged for accuracy.
Replayed replay_inputs(const Setting& setting, WorkerPool& pool, const Case& c, Arrays inputs);

// The smallest slice that fails in the same way and is found within Setting::shrink_seconds.
Replayed shrink_by_slicing(const Setting& setting, const Replayed& failed);

// As in "hq[3:4] tq[96:97]": the dimensions that were cut.
std::string describe_slice(const Case& whole, const Replayed& part);

}  // namespace attncheck

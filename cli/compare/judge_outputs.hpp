// Judges the outputs that a saved call holds.
#pragma once

#include "cli/compare/saved_call.hpp"
#include "harness/kernel.hpp"

namespace attncheck {

struct JudgedOutputs {
  Result result;
  std::string diagnosis;  // of a NaN or an infinity: see diagnose_range
};

// The inputs must be finite. Of `kernel`, only the name, the device and the profile are read.
JudgedOutputs judge_outputs(const Dump& dump, const Kernel& kernel, int threads);

// Adds the hints, which cost further references where values are wrong.
Failure explain_outputs(const SavedCall& call, const Dump& dump, const Result& result, int threads);

}  // namespace attncheck

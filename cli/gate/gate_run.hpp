// Runs kernels through the gate.
#pragma once

#include "cli/gate/baseline.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {

struct GateOutcome {
  Verdict verdict;
  Record record;  // for the next baseline, when `update` is set and the kernel passed
};

// Replays the baseline's cases beside those of the plan, prints, and records. With `update`, lost
// coverage and growth are accepted, and only remarked on. Each kernel's `amends` has the last word
// on its summary.
std::vector<GateOutcome> gate_kernels(const std::vector<Kernel>& kernels, const Baseline& baseline,
                                      const Plan& plan, bool update, ResultsFolder& folder,
                                      const std::vector<std::function<void(Summary&)>>& amends);

}  // namespace attncheck

// The gate's comparison of a kernel's time and memory with those of its previous build.
#pragma once

#include "cli/commands.hpp"
#include "cli/gate/cost_comparison.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {

class SpeedGate {
 public:
  // Throws UsageError.
  SpeedGate(const GateArguments& arguments, const std::vector<Kernel>& kernels);

  // Times the kernel now, when nothing else runs. The result adds what was found to its summary.
  std::function<void(Summary&)> run(const Kernel& kernel, ResultsFolder& folder) const;

 private:
  void judge(const CostComparison& costs, bool named, Summary& found) const;

  const GateArguments& arguments_;
  Allowance allowance_;
  std::vector<Case> cases_;
};

}  // namespace attncheck

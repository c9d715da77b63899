// The gate's comparison of a kernel's time and memory with those of its previous build.
#pragma once

#include "cli/common/arguments.hpp"
#include "cli/gate/comparison.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {

struct SpeedArguments {
  std::string previous;  // empty: nothing is timed
  std::vector<std::string> cases;
  std::string max_slowdown;
  std::string max_memory_growth;

  std::vector<Flag> flags();
};

class SpeedGate {
 public:
  // Throws UsageError.
  SpeedGate(const SpeedArguments& arguments, const KernelArguments& kernel_arguments,
            const std::vector<Kernel>& kernels);

  // Times the kernel now, when nothing else runs. The result adds what was found to its summary.
  std::function<void(Summary&)> run(const Kernel& kernel, ResultsFolder& folder) const;

 private:
  void judge(const CostComparison& costs, bool named, Summary& found) const;

  const SpeedArguments& arguments_;
  const KernelArguments& kernel_arguments_;
  Allowance allowance_;
  std::vector<Case> cases_;
};

}  // namespace attncheck

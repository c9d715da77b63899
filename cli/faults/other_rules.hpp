// The pass rules of four other test suites, applied to a kernel on normal inputs.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "properties/trial.hpp"

namespace attncheck {

inline constexpr std::array<std::string_view, 4> kOtherRules{"2x-plain", "rel-RMS", "NMSE", "atol"};

// For each of kOtherRules.
using RuleVerdicts = std::array<bool, kOtherRules.size()>;

// The cases that the rules see, for the faults of one control.
class OtherRules {
 public:
  OtherRules(const Kernel& control, const Execution& execution);

  [[nodiscard]] bool applies() const { return !samples_.empty(); }

  // Whether each rule objects to the kernel in a case in which it accepts the control.
  [[nodiscard]] RuleVerdicts flags(const Kernel& kernel) const;
  // Whether it objects to the control in any case.
  [[nodiscard]] RuleVerdicts false_alarms() const;

 private:
  struct Sample {
    Case c;
    Arrays inputs;
    Expectations exact;
    Arrays plain;
    RuleVerdicts flags_control{};
  };

  [[nodiscard]] RuleVerdicts apply(const Kernel& kernel, WorkerPool& pool,
                                   const Sample& sample) const;

  Execution execution_;
  std::vector<Sample> samples_;
};

}  // namespace attncheck

// Finds the conventions and roundings that a kernel has and does not declare. docs/learning.md
// gives the rules. What is found goes into Kernel::learned, and the kernel is changed to match.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

bool has_undeclared(const Kernel& kernel);

// Finds the layouts, the causal alignment, the default scale and a transposed state. These decide
// which cases a kernel takes, so they come before its limits are probed. The kernel's spare worker
// makes the calls. Returns what `find_plain_case` gives under the conventions that were found, in a
// dtype that `where` allows if the kernel takes one.
std::optional<Case> learn_conventions(Kernel& kernel, const KernelRequest& request,
                                      const Where& where, std::string* refusal);

// Finds the base of the LSE and the profile, within the kernel's limits, and in the dtypes that
// `where` allows.
void learn_numerics(Kernel& kernel, const KernelRequest& request, const Case& plain,
                    const Where& where);

// Whether values at this distance from the right ones show a convention, given their distance
// without it. Bounds cannot decide that, since the kernel's roundings are not known yet.
inline bool shows_convention(double distance_with, double distance_without) {
  constexpr double kMostDistance = 0.1;  // even 8-bit operands err by less
  constexpr double kLeastGain = 4;
  return distance_with <= kMostDistance && kLeastGain * distance_with < distance_without;
}

}  // namespace attncheck::inline runner

// Chooses and compiles the variants that a run of a kernel draws its cases from.
#pragma once

#include "runner/runner.hpp"

namespace attncheck::inline runner {

// Sets Kernel::variants, and adds notes on what they leave out. They depend on the plan's seed,
// conditions, properties and length, and neither on its threads nor on what a cache holds. Does
// nothing for a kernel that does not compile. Throws UsageError for conditions that do not parse.
void choose_variants(Kernel& kernel, const Plan& plan);

}  // namespace attncheck::inline runner

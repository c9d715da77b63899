// What a case asks of any kernel, by the field's conventions. docs/bench.md gives the formulas.
#pragma once

#include "harness/kernel.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck::inline runner {

// The queries in use.
double tokens_in(const Case& c);

// A pass with its operations and bytes, and no time yet.
Timing cost_of(const Case& c, bool backward, bool with_statistic);

// The bytes of all the tensors that a pass is given, and of the inputs among them.
double tensor_bytes(const Case& c, bool backward, bool with_statistic);
double input_bytes(const Case& c, bool backward);

// The case as the kernel can be given it: without gradients if it has none, and with the other
// causal alignment where it takes only that, and equal lengths make the two the same.
Case as_taken(const Case& c, const Kernel& kernel);

}  // namespace attncheck::inline runner

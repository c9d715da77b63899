// What a case asks of any kernel, by the field's conventions. docs/bench.md gives the formulas.
#pragma once

#include "runner/timing/measurement.hpp"

namespace attncheck::inline runner {

// The queries in use.
double tokens_in(const Case& c);

// A pass with its operations and bytes, and no time yet.
Timing cost_of(const Case& c, bool backward, bool with_statistic);

// The bytes of all the tensors that a pass is given, and of the inputs among them.
double tensor_bytes(const Case& c, bool backward, bool with_statistic);
double input_bytes(const Case& c, bool backward);

}  // namespace attncheck::inline runner

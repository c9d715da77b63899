// Calls each variant once, before a run draws many cases from it.
#pragma once

#include "properties/generate/variants.hpp"
#include "properties/trial.hpp"

namespace attncheck::inline runner {

// Takes out the variants that the kernel refuses, and the gradients of those whose backward pass it
// refuses. A variant with a fault stays, for the run to report. Returns notes on what it took out,
// and on the autotuner's configurations that ran.
std::vector<std::string> try_out(const Kernel& kernel, const Execution& execution,
                                 std::vector<Variant>& variants);

}  // namespace attncheck::inline runner

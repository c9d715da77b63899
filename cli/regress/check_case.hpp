// Runs one case of a regression, and holds the kernel to the file's demands.
#pragma once

#include "cli/regress/regression.hpp"
#include "runner/diagnose/triage.hpp"

namespace attncheck {

// A pass that is not weak is evidence about the bug: every tensor that the file names was compared,
// and could have failed.
Result check_regression_case(const Regression& regression, const Setting& setting, const Case& c);

// Whether the kernel itself declares all that the file demands.
bool promises_demands(const Kernel& kernel, const Regression& regression);

}  // namespace attncheck

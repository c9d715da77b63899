// A run over several kernels, as the user sees it.
#pragma once

#include "properties/results_file.hpp"
#include "properties/runner.hpp"

namespace attncheck {

// Shows progress, prints each failure and the kernel's verdict, and records every result.
Summary verify_aloud(const Kernel& kernel, const Plan& plan, ResultsFolder& folder);

}  // namespace attncheck

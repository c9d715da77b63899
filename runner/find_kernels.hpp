// Finds kernels by their name, and learns what a Python function left undeclared.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

// A plugin may hold several kernels. Throws UsageError and EnvironmentError.
std::vector<Kernel> find_kernels(const KernelRequest& request);

}  // namespace attncheck::inline runner

// Finds kernels by their name, and learns what they left undeclared.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

// A plugin may hold several kernels. No rounding is learned from a dtype, or from gradients, that
// the conditions of `where` rule out, and their limits on lengths shorten probing. Throws
// UsageError and EnvironmentError.
std::vector<Kernel> find_kernels(const KernelRequest& request, const std::string& where = "");

}  // namespace attncheck::inline runner

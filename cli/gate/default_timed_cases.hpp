// The cases at which the gate times a kernel, where none is named.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck {

// A long sequence with its backward pass, and one step of decoding, each moved into the kernel's
// domain. Either is left out where that fails.
std::vector<Case> default_timed_cases(const Kernel& kernel);

}  // namespace attncheck

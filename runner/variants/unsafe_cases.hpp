// Keeps from a kernel the cases on which the library that it calls can take a GPU down.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

// `compiler` is what a call of the kernel has used. A second call changes nothing.
void rule_out_unsafe_cases(Kernel& kernel, const std::string& compiler);

}  // namespace attncheck::inline runner

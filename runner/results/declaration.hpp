// What a kernel must declare before it can pass, in a form that its author can paste.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

// Why a kernel with something in Kernel::learned has no pass, and the declaration that mends that.
// `with_limits` adds the limits that probing found to it.
std::string undeclared_gap(const Kernel& kernel, bool with_limits);

}  // namespace attncheck::inline runner

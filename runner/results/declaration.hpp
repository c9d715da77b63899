// What a kernel must declare before it can pass, in a form that its author can paste.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

// Why a kernel with something in Kernel::learned has no pass, and the declaration that mends that.
// `with_limits` adds the limits that probing found to it.
std::string undeclared_gap(const Kernel& kernel, bool with_limits);
bool is_undeclared_gap(const std::string& gap);

// Lists the cases beyond its limits among what is not checked.
void note_limits(Kernel& kernel);

}  // namespace attncheck::inline runner

// The screen that ends a kernel's run: its verdict, its faults, what was covered and what was not.
#pragma once

#include "cli/common/console.hpp"

namespace attncheck {

// Detail::full adds the tables by property and dtype, and more of the reasons for refusals.
std::string format_summary(const Kernel& kernel, const Summary& summary, Detail detail);

// Why the run has no pass, or for one that failed, what it left out. Empty for a pass.
std::string format_gap(const Summary& summary);

}  // namespace attncheck

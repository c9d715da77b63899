// A module of FlashInfer takes a minute or more to build, so a default run has time for only one
// round of builds. These are the modules of that round.
#pragma once

#include "runner/variants/compiler.hpp"

namespace attncheck::inline runner {

// The plain case, the same in the other 16-bit dtype, and one with another head dim and with
// numeric options such as a window switched on. Those that dry calls refuse are left out.
std::vector<Case> cases_of_first_modules(const Kernel& kernel, Compiler& compiler,
                                         const Case& plain);

// Builds them side by side, before the first real call would build one alone. Does nothing for a
// kernel that does not use FlashInfer.
void build_first_modules(const Kernel& kernel, double timeout);

}  // namespace attncheck::inline runner

// Finds a part of a kernel that can change without git seeing it.
#pragma once

#include "cli/gate/baseline.hpp"
#include "cli/gate/sources.hpp"

namespace attncheck {

// Words to follow "it runs, because". Empty where git and the baseline account for all of it.
std::string unseen_part(const Kernel& kernel, const Sources& sources, const Repository& repository,
                        const Baseline& baseline);

}  // namespace attncheck

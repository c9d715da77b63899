// Python's `verify` sends the caller's function to worker processes, where it may be set up
// otherwise: state in a C extension or a cache does not travel. So before it passes, the caller
// repeats some of the cases with the very function. python/attncheck/_in_caller.py is its side.
#pragma once

#include "runner/runner.hpp"

namespace attncheck::inline runner {

// Its case, without the gradients if the kernel refused those.
Case as_passed(const Result& result);

// Why the pass that workers gave these cases does not hold in the caller. Empty if it does, or if
// the function came from no caller.
std::string objection_of_caller(const Setting& setting, const std::vector<GivenCase>& passed);

// Sets the task's `amend` and `on_end`, so that it passes only if the caller does not object.
void confirm_in_caller(Task& task);

}  // namespace attncheck::inline runner

// Finds out what a Python function left undeclared, by calling it.
#pragma once

#include "harness/kernel.hpp"
#include "harness/worker.hpp"

namespace attncheck::inline runner {

// A case that the kernel runs without raising, under its present layout. If it crashes or hangs
// there, the case is also added to Kernel::suspects. If there is none, `refusal` gets a message
// with the first traceback. Cases that meet `preferred` are tried first.
std::optional<Case> find_plain_case(Kernel& kernel, WorkerPool& pool, double timeout,
                                    const Where& preferred = {}, std::string* refusal = nullptr);

// Finds whether it has a backward pass and returns an LSE and, unless it declares limits, which
// cases it refuses. The kernel gains what was found, and a note with the declaration to paste.
// Nothing is judged here: a call that crashes, has an accident or gives wrong values counts as
// taken. Where `where` limits a length by a number, long cases past that are not tried.
void probe_limits(Kernel& kernel, WorkerPool& pool, const Case& plain, double timeout,
                  const Where& where);

}  // namespace attncheck::inline runner

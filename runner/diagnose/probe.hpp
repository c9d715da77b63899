// Finds out what a Python function left undeclared, by calling it.
#pragma once

#include "harness/kernel.hpp"
#include "harness/worker.hpp"

namespace attncheck::inline runner {

// Finds whether it has a backward pass and returns an LSE and, unless it declares limits, which
// cases it refuses. The kernel gains what was found, and a note with the declaration to paste.
// Nothing is judged here: a call that crashes, has an accident or gives wrong values counts as
// taken.
void probe(Kernel& kernel, WorkerPool& pool, double timeout);

}  // namespace attncheck::inline runner

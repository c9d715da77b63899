// A run over several kernels, as the user sees it.
#pragma once

#include "runner/results/results_file.hpp"
#include "runner/runner.hpp"

namespace attncheck {

// Shows progress, prints each failure and each kernel's verdict, and records every result. An
// error is thrown on once the reports are written, with the kernels that it ended as unfinished.
// Of a task's own observer, `amend` and `on_end` are called before anything is printed.
std::vector<Summary> verify_aloud(std::vector<Task> tasks, ResultsFolder& folder);

}  // namespace attncheck

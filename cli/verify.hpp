// A run over several kernels, as the user sees it.
#pragma once

#include "runner/results/results_file.hpp"
#include "runner/runner.hpp"

namespace attncheck {

// What a caller has to say about a kernel's run, before it is printed and recorded.
struct Review {
  std::function<void(Result&)> result = [](Result&) {};
  std::function<void(Summary&)> summary = [](Summary&) {};
};

struct Verification {
  const Kernel& kernel;
  Plan plan;
  Review review;
};

// Shows progress, prints each failure and each kernel's verdict, and records every result. An
// error is thrown on once the reports are written, with the kernels that it ended as unfinished.
std::vector<Summary> verify_aloud(const std::vector<Verification>& all, ResultsFolder& folder);

}  // namespace attncheck

// Takes kernels of one operator through their cases side by side, on several threads.
#pragma once

#include "runner/schedule/run.hpp"

namespace attncheck::inline runner {

// Returns when no run has a case left. What ended one of them early is in its `error`.
void run_side_by_side(const std::vector<Run*>& runs);

}  // namespace attncheck::inline runner

// Runs the `bench` command of an attncheck executable, and reads its result files. Those are
// documented, so the executable may be of any release. Both functions throw EnvironmentError.
#pragma once

#include "properties/trial.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck {

// A bundled kernel as that executable has it: its operator, device, domain and backward pass.
// It has no `command`, since only the executable itself can talk to its workers.
Kernel bundled_in(const std::string& executable, const Kernel& kernel, const Execution& execution);

// One round of the bundled kernel of that name, in a new process.
Measurement measure_with(const std::string& executable, const Kernel& kernel, const Case& c,
                         const Execution& execution);

}  // namespace attncheck

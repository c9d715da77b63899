// Starts the workers of a Python function as forks of one process that has imported it.
// python/attncheck/_worker/forking.py is that process.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "harness/channel.hpp"

namespace attncheck::inline harness {

// Gives a child of this process that leads a process group, holds the three files, and does what
// the command would. Gives nothing where the command must be run: it is no plain Python worker, or
// nothing of it can be forked safely.
std::optional<pid_t> fork_worker(const std::vector<std::string>& command, const Fd& channel,
                                 const Fd& output, const Fd& lifeline);

}  // namespace attncheck::inline harness

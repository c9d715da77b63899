// Workers that are started ahead for a Python function that crashes. Shrinking a crash needs a new
// worker for each step, and one takes seconds to get its GPU context.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/worker.hpp"

namespace attncheck::inline harness {

// One that has made no call: from the reserve, or started here. Throws as Worker's constructor.
std::unique_ptr<Worker> unused_worker(const std::vector<std::string>& command);

// Starts a few in the background, after a worker of that command was lost.
void fill_reserve(const std::vector<std::string>& command);

// Waits until none is still starting, which would disturb a timed call.
void await_reserve();

}  // namespace attncheck::inline harness

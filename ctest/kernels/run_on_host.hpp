// Runs a lambda as a kernel on the host executor.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "kernels/device/launch.hpp"
#include "kernels/device/primitives.hpp"

namespace attncheck {

// Returns the error, or "".
template <class Body>
std::string run_on_host(const LaunchShape& shape, const Body& body, uint64_t schedule = 0) {
  Queue queue{.schedule = schedule};
  launch(queue, +[](const Body* bound) { (*bound)(); }, shape, &body);
  return queue.error == nullptr ? "" : queue.error;
}

inline testing::AssertionResult mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

}  // namespace attncheck

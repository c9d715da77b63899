// Calls a function of the kernel, and keeps what it throws apart from attncheck's own exceptions.
#pragma once

#include <stdexcept>
#include <string>

#include "harness/worker/device.hpp"
#include "kernels/attncheck_kernel.h"

namespace attncheck::inline harness {

struct KernelThrew : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An error that the kernel returned, or that of a launch which was refused. The worker can go on.
struct LaunchError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws KernelThrew and std::bad_alloc.
template <class Result>
Result call_kernel(Result (*function)(const attncheck_call*), const attncheck_call& call) try {
  return function(&call);
} catch (const std::bad_alloc&) {
  throw;
} catch (const std::exception& error) {
  throw KernelThrew(error.what());
}

using Pass = decltype(attncheck_kernel::forward);

// Starts a forward or a backward pass. Throws LaunchError too.
inline void launch(Pass pass, const attncheck_call& call, Device& device) {
  const char* error = call_kernel(pass, call);
  if (error == nullptr) return;
  const std::string kept = error;
  device.synchronise();
  throw LaunchError(kept);
}

// Waits for all that was started. Throws LaunchError.
inline void await_launches(Device& device) {
  if (const std::string error = device.synchronise(); !error.empty()) throw LaunchError(error);
}

}  // namespace attncheck::inline harness

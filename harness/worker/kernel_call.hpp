// Calls a function of the kernel, and keeps what it throws apart from attncheck's own exceptions.
#pragma once

#include <stdexcept>

#include "kernels/attncheck_kernel.h"

namespace attncheck::inline harness {

struct KernelThrew : std::runtime_error {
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

}  // namespace attncheck::inline harness

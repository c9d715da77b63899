// Decides whose fault a CUDA error is: the kernel's, or that of attncheck or the machine.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace attncheck::inline harness {

// For a call of attncheck's own, which was to do `purpose`, as in "copy a tensor". Throws
// DeviceFault if the error is an earlier fault of the kernel, and else EnvironmentError.
void check_own(cudaError_t error, const char* purpose);

// Waits for the kernel's work, as Device::synchronise does.
std::string await_kernel();

}  // namespace attncheck::inline harness

// Decides whose fault a CUDA error is.
#include "harness/worker/cuda_error.hpp"

#include <fmt/core.h>

#include "fixtures/errors.hpp"
#include "harness/worker/device.hpp"

namespace attncheck::inline harness {
namespace {

std::string describe(cudaError_t error) {
  return fmt::format("CUDA: {} ({})", cudaGetErrorString(error), cudaGetErrorName(error));
}

// A fault on the GPU, such as an illegal address, is sticky: every later call returns it too.
void wait_for_device() {
  const cudaError_t error = cudaDeviceSynchronize();
  if (error == cudaErrorECCUncorrectable || error == cudaErrorNvlinkUncorrectable) {
    throw EnvironmentError("the GPU has a hardware fault: " + describe(error));
  }
  if (error != cudaSuccess) throw DeviceFault(describe(error));
}

bool lacks_code(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion ||
         error == cudaErrorJitCompilerNotFound || error == cudaErrorJitCompilationDisabled;
}

}  // namespace

void check_own(cudaError_t error, const char* purpose) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or await_kernel would take it for the error of a launch
  wait_for_device();
  throw EnvironmentError(
      fmt::format("attncheck itself failed to {}: {}", purpose, describe(error)));
}

// A plugin has its own copy of the runtime, so only a bundled kernel leaves a launch's error here.
std::string await_kernel() {
  const cudaError_t launch = cudaGetLastError();
  wait_for_device();
  if (lacks_code(launch)) {
    throw EnvironmentError(
        fmt::format("this build of attncheck has no code of that kernel for this GPU: {}. Add the "
                    "GPU to CMAKE_CUDA_ARCHITECTURES, or pass --device host",
                    describe(launch)));
  }
  return launch == cudaSuccess ? "" : describe(launch);
}

}  // namespace attncheck::inline harness

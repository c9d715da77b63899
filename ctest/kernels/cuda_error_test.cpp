// Whose fault a CUDA error is, with a stand-in for the runtime's error state.
#include "harness/worker/cuda_error.hpp"

#include <gmock/gmock.h>

#include <utility>

#include "fixtures/errors.hpp"
#include "harness/worker/device.hpp"

namespace {

cudaError_t last_error;
cudaError_t sticky_error;

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, sticky_error); }
cudaError_t cudaDeviceSynchronize() { return sticky_error; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "its text"; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "its name"; }

namespace attncheck {
namespace {

TEST(CudaError, OfOurOwnCallIsNotLeftForTheKernel) {
  sticky_error = cudaSuccess;
  for (const cudaError_t error : {cudaErrorNoKernelImageForDevice, cudaErrorInvalidValue}) {
    last_error = error;
    EXPECT_THROW(check_own(error, "launch"), EnvironmentError);
    EXPECT_EQ(await_kernel(), "");
  }
}

TEST(CudaError, ThatIsStickyStaysTheKernels) {
  last_error = sticky_error = cudaErrorIllegalAddress;
  EXPECT_THROW(check_own(cudaErrorIllegalAddress, "copy"), DeviceFault);
  EXPECT_THROW(await_kernel(), DeviceFault);
}

TEST(CudaError, OfTheHardwareIsNotTheKernels) {
  last_error = sticky_error = cudaErrorECCUncorrectable;
  EXPECT_THROW(await_kernel(), EnvironmentError);
}

TEST(CudaError, OfALaunchIsTheKernelsUnlessOurBuildLacksItsCode) {
  sticky_error = cudaSuccess;
  last_error = cudaErrorInvalidConfiguration;
  EXPECT_EQ(await_kernel(), "CUDA: its text (its name)");
  last_error = cudaErrorNoKernelImageForDevice;
  EXPECT_THROW(await_kernel(), EnvironmentError);
}

}  // namespace
}  // namespace attncheck

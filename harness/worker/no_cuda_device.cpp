// What a build without a CUDA Toolkit says about GPUs.
#include "fixtures/errors.hpp"
#include "harness/worker/device.hpp"

namespace attncheck::inline harness {

std::unique_ptr<Device> open_cuda() {
  if (!gpu_is_installed()) return nullptr;
  throw EnvironmentError(
      "this machine has a GPU, but attncheck was built without a CUDA Toolkit (12 or newer): "
      "install one and build again, or pass --device host");
}

}  // namespace attncheck::inline harness

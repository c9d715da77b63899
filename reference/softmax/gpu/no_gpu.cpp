// What a build without a CUDA Toolkit has in place of cuda_gpu.cu.
#include "fixtures/errors.hpp"
#include "reference/softmax/gpu/gpu.hpp"

namespace attncheck {

std::unique_ptr<Gpu> open_gpu() {
  throw EnvironmentError("cannot open a GPU for the reference: this build has no CUDA code");
}

}  // namespace attncheck

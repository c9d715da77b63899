// The list of bundled kernels.
#include "kernels/bundled.hpp"

#include "kernels/softmax/descriptors.hpp"

namespace attncheck {

std::vector<const attncheck_kernel*> bundled_kernels() {
  return {
      on_host::plain_kernel(), on_host::flash_kernel(), on_host::flash_deterministic_kernel(),
#ifdef ATTNCHECK_HAVE_CUDA
      on_cuda::plain_kernel(), on_cuda::flash_kernel(), on_cuda::flash_deterministic_kernel(),
#endif
  };
}

}  // namespace attncheck

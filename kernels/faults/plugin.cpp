// Makes a plugin of the edited copy of the flash kernel, which comes first on the include path.
#include "kernels/softmax/flash.cu"

const attncheck_kernel* const* attncheck_kernels() {
  static const attncheck_kernel* const kernels[] = {attncheck::on_host::ATTNCHECK_SEEDED_KERNEL(),
                                                    nullptr};
  return kernels;
}

// Makes a plugin of one kernel of an edited source, whose copy comes first on the include path.
#include <cstring>

#include ATTNCHECK_SEEDED_SOURCE

const attncheck_kernel* const* attncheck_kernels() {
  static const attncheck_kernel* kernels[2] = {};
  for (const attncheck_kernel* kernel : attncheck::on_host::ATTNCHECK_SEEDED_FAMILY()) {
    if (std::strcmp(kernel->name, ATTNCHECK_SEEDED_KERNEL) == 0) kernels[0] = kernel;
  }
  return kernels;
}

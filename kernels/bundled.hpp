// The kernels that ship with attncheck.
#pragma once

#include <vector>

#include "kernels/attncheck_kernel.h"

namespace attncheck {

// Each kernel once for the host and, in a build with a CUDA Toolkit, once more for CUDA.
std::vector<const attncheck_kernel*> bundled_kernels();

}  // namespace attncheck

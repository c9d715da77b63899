// The kernels that ship with attncheck.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/attncheck_kernel.h"

namespace attncheck {

// Each kernel once for the host and, in a build with a CUDA Toolkit, once more for CUDA. One
// that is GPU-only comes once, for CUDA, in every build.
std::vector<const attncheck_kernel*> bundled_kernels();

// Whether this is a bundled kernel for one kind of GPU, which the host executor cannot run.
bool is_gpu_only(std::string_view name);

// NULL, or why the current GPU cannot run the bundled kernel of this name.
const char* gpu_obstacle(std::string_view name);

}  // namespace attncheck

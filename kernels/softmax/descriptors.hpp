// The descriptors of the softmax_attention kernels. Each compilation defines its own target's.
#pragma once

#include "kernels/attncheck_kernel.h"

namespace attncheck {

inline namespace on_host {
const attncheck_kernel* plain_kernel();
const attncheck_kernel* flash_kernel();
const attncheck_kernel* flash_deterministic_kernel();
}  // namespace on_host

inline namespace on_cuda {
const attncheck_kernel* plain_kernel();
const attncheck_kernel* flash_kernel();
const attncheck_kernel* flash_deterministic_kernel();
}  // namespace on_cuda

}  // namespace attncheck

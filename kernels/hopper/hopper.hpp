// `hopper`: the forward pass of softmax attention with wgmma and TMA. See docs/bundled-kernels.md.
#pragma once

#include "kernels/attncheck_kernel.h"

namespace attncheck::hopper {

// NULL where the kernel can run on the current GPU, else why not.
const char* obstacle();

const char* supports(const attncheck_call* call);
const char* forward(const attncheck_call* call);

inline constexpr attncheck_kernel kKernel{
    .version = ATTNCHECK_INTERFACE_VERSION,
    .name = "hopper",
    .summary = "forward with wgmma and TMA; runs only on a Hopper GPU (sm_90a), never on the host",
    .op = "softmax_attention",
    .device = "cuda",
    .profile = "tensor_core",
    .domain = "dtype=fp16,bf16 d<=128 dv<=128 d%8=0 dv%8=0",
    .options = nullptr,
    .layout = nullptr,
    .conventions = "lse_empty=-inf",
    .deterministic = "o lse",
    .batch_invariant = "o lse",
    .bit_equal = "decode",
    .supports = supports,
    .workspace_bytes = [](const attncheck_call*) { return sizeof(uint32_t); },  // the tasks taken
    .forward = forward,
    .backward = nullptr};

}  // namespace attncheck::hopper

// ggml's one fp16 mask, which carries all visibility, the bias, and ALiBi's distances.
#pragma once

#include <vector>

#include "kernels/ggml/call.hpp"

namespace attncheck::ggml {

// NULL, or why the mask cannot say exactly what the call asks for.
const char* mask_refusal(const attncheck_call* call);

bool needs_mask(const attncheck_call* call);

// Keys, queries, heads and sequences. The last two are 1 where they share a mask.
std::array<int64_t, 4> mask_shape(const attncheck_call* call, int64_t row_multiple);

std::vector<Half> make_mask(const attncheck_call* call, const std::array<int64_t, 4>& shape);

}  // namespace attncheck::ggml

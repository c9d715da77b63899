// softmax_attention as a framework computes it in 16 bits, one operation after another. It is the
// yardstick of FlashAttention's pass rule, and no part of attncheck's own.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck {

// o, dq, dk and dv. Each operation sums exactly, and rounds its result to the case's dtype.
Arrays plain_16_bit_attention(const Case& c, const Arrays& inputs);

}  // namespace attncheck

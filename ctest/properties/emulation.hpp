// Softmax attention in plain fp32 loops, which can round wherever a real kernel might.
#pragma once

#include "kernels/attncheck_kernel.h"

namespace attncheck::test {

struct Style {
  bool weights = false;  // these round to q's dtype, as their names in a profile say
  bool scaled_query = false;
  bool scores = false;
  bool rounded_sum = false;
  bool polynomial_exp = false;
  bool partials = false;
  int sum_interval = 0;  // running sums are rounded after this many terms
  bool tf32 = false;     // operands and weights are cut to 11 digits
  bool bf16 = false;     // operands and weights are rounded to bf16

  int dropped_keys = 0;    // at the end of each sequence
  int unwritten_rows = 0;  // at the end of each sequence of O
  int diagonal_shift = 0;
  float dk_factor = 1;
  bool truncated_output = false;
};

// Both passes at once.
void emulate(const attncheck_call& call, const Style& style);

// A host kernel whose backward pass has nothing left to do.
attncheck_kernel describe(const char* name, const char* profile, const char* domain,
                          const char* (*forward)(const attncheck_call*));

template <Style kStyle>
const char* styled(const attncheck_call* call) {
  emulate(*call, kStyle);
  return nullptr;
}

}  // namespace attncheck::test

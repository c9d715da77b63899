// Finds the dot product that leaves the range of a 16-bit format in softmax attention.
#pragma once

#include "cli/compare/saved_call.hpp"

namespace attncheck {

// As in "the score q·k reaches 2.9e+06 at …, and fp16 ends at 65504". Empty if no such product
// that enters the non-finite elements of that result is found.
std::string overflowing_product(const Dump& dump, const std::string& result);

// The largest size of q·k in softmax attention, with the scale if that is over 1. Hidden keys
// count, since a kernel masks a score after it has formed it.
double largest_score(const Dump& dump, int threads);

}  // namespace attncheck

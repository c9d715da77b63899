// A chunked kernel on the CPU that rounds to 16 bits where FLA's do.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck {

// For linear_attention, simple_gla, gla and the three delta rules, with no options but the states
// and no grouped heads. Gives every result, before its last rounding.
Arrays emulate_chunks(const Case& c, const Arrays& inputs, double scale);

}  // namespace attncheck

// The definition of cosine_attention: its plain formula in fp64.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck {

// Gives o and the gradients that the case asks for. Like softmax_formula, it is for small cases.
Arrays cosine_formula(const Case& c, const Arrays& inputs);

}  // namespace attncheck

// The operator softmax_attention. formula.cpp defines it.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

const Operator& softmax_attention();

// Why no caller could pass these lists of keys or these positions, with the place; else empty. A
// case of another operator has none.
std::string impossible_index(const Case& c, const Arrays& inputs);

}  // namespace attncheck

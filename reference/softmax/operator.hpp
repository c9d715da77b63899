// The operator softmax_attention. formula.cpp defines it.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

const Operator& softmax_attention();

}  // namespace attncheck

// The operator cosine_attention.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

const Operator& cosine_attention();

}  // namespace attncheck

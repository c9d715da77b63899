// The small operators that serving stacks run beside attention.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

const Operator& causal_conv1d();
const Operator& lse_merge();

}  // namespace attncheck

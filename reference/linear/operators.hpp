// The operators of the linear family.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

std::vector<const Operator*> linear_operators();

}  // namespace attncheck

// Tests whether a dropout mask is what independent draws would give. In a mask, 1 keeps a weight,
// 0 drops it, and NaN stands for one that could not be seen.
#pragma once

#include <optional>

#include "properties/result.hpp"

namespace attncheck::inline properties {

// Its rate, and its independence along every axis.
std::optional<Finding> judge_mask(const std::string& name, const std::string& axes,
                                  const Array& mask, double rate);

// Whether two masks of one shape have more in common than chance gives.
bool are_related(const Array& a, const Array& b);

}  // namespace attncheck::inline properties

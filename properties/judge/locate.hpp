// Says where in a tensor its wrong elements lie.
#pragma once

#include <string>
#include <vector>

#include "properties/judge/bound.hpp"

namespace attncheck::inline properties {

// As in "only the last row; only head 2", or empty when they follow no pattern.
// Only the wrong elements that are `finite` count, or only the others.
std::string locate(const Comparison& x, bool finite);

// See Finding::heat.
std::vector<std::vector<float>> heat_map(const Comparison& x);

// What one index along the axis of that letter is called.
std::string axis_noun(char axis);

}  // namespace attncheck::inline properties

// Orders cases so that the first few cover many pairs of features.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "fixtures/case.hpp"

namespace attncheck::inline runner {

// The first case stays first. Each next one has the most pairs of features that no earlier one
// has, as in fp16 with causal, or GQA with a window. Keys in `ignored` are no features.
std::vector<Case> by_new_pairs(std::vector<Case> cases, const std::set<std::string>& ignored,
                               size_t count);

}  // namespace attncheck::inline runner

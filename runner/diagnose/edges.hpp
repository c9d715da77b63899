// The features that put a case at an edge, each with the nearest case that lacks it.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

struct Edge {
  Clause condition;  // as in "scale<=0"
  Case without;
};

// Those of `is_edge` that the case has, and that it can do without.
std::vector<Edge> edges_of(const Case& c, const Kernel& kernel);

}  // namespace attncheck::inline runner

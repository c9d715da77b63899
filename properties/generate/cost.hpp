// What a large case costs to check, for the properties that draw cases as large as they can afford.
#pragma once

#include "properties/generate/generator.hpp"

namespace attncheck::inline properties {

// Of the kernel and the reference together. 1e9 takes one core about half a second.
double cost_of(const Kernel& kernel, const Case& c);

// The most that one such case may cost. The first ones get less, so that a short run stays quick.
double budget_at_scale(const Draw& draw);

// The case with the least `sample` that meets the budget, or else the last that still saves much.
Case sampled(const Kernel& kernel, const Case& c, double budget);

}  // namespace attncheck::inline properties

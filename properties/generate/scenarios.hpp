// Scenarios: cases aimed at a kind of fault that random cases seldom show. Each takes the place of
// some of a property's ordinary cases.
#pragma once

#include <span>

#include "properties/generate/generator.hpp"

namespace attncheck::inline properties {

struct Scenario {
  std::string_view property;
  std::string_view name;
  int64_t period;  // it takes one of the property's cases in this many
  int64_t first;   // the index of the first: early, so that a short run has it
  Case (*draw)(Draw& draw, int64_t turn);  // `turn` counts its cases
  bool (*suits)(const Draw&) = [](const Draw&) { return true; };
  int patience = kPatience;
};

std::span<const Scenario> scenarios();
// The one whose turn it is; null: an ordinary case.
const Scenario* scenario_for(std::string_view property, const Draw& draw);

}  // namespace attncheck::inline properties

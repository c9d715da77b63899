// A property: which cases to draw, and what must hold for each. Each has a file of its name.
#pragma once

#include <span>
#include <string_view>

#include "properties/generate/generator.hpp"
#include "properties/trial.hpp"

namespace attncheck::inline properties {

struct Property {
  std::string_view name;
  std::string_view summary;
  int weight;  // its share of a default run; 0: only when asked for
  Case (*draw)(Draw& draw);
  void (*check)(Trial& trial);
  // Whether an operator has what the property is about. No case is drawn for another.
  bool (*suits)(const Signature&) = [](const Signature&) { return true; };
  // Whether a case has what the property is about. No other is drawn.
  bool (*applies)(const Kernel&, const Case&) = [](const Kernel&, const Case&) { return true; };
  // Without a weight: whether a default run of that kernel still gives it one turn in each round.
  bool (*joins_default)(const Kernel&) = [](const Kernel&) { return false; };
};

std::span<const Property> all_properties();
const Property& find_property(std::string_view name);

// Runs the check, and returns the trial's result.
Result check(const Property& property, Trial& trial);

// The check of `accuracy`, which some other properties apply to cases of their own.
void check_accuracy(Trial& trial);

}  // namespace attncheck::inline properties

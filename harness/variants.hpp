// The few compiled variants to which a kernel that compiles is held. runner/variants/ measures and
// chooses them, and properties/generate/variants.hpp says which cases each can run.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "fixtures/case.hpp"

namespace attncheck::inline harness {

// One set of compiled code.
struct Variant {
  Case c;  // for which it was compiled
  // By dimension: the sizes that were tried, and whether each runs the same code. A dimension that
  // is not listed keeps its size.
  std::map<std::string, std::map<int64_t, bool>> sizes;
};

struct Variants {
  // Dimensions and options, and `grad`, that no compiled code depends on.
  std::set<std::string> free_keys;
  // Options whose code depends only on whether they are at their default.
  std::set<std::string> switches;
  bool free_placement = false;  // no code depends on layouts, strides and offsets
  // Empty: nothing compiles, and only the autotuner's configurations are left to draw.
  std::vector<Variant> shared;
  // By the name of a scenario, or of a property that has_own_variants: the only cases that it may
  // repeat, with other values. One that is not listed draws freely.
  std::map<std::string, std::vector<Case>, std::less<>> own;
  int64_t configs = 1;  // the values of the key `config`
  // The names of the pieces that are compiled. Empty where the compiler cannot be asked.
  std::set<std::string> code;
  int64_t spare = 0;  // further pieces, or else variants, for each stage of a failure's diagnosis
};

}  // namespace attncheck::inline harness

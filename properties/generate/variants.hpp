// The few compiled variants to which a kernel that compiles is held, and the many cases that each
// can run without another compilation. runner/variants/ measures and chooses them.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "harness/kernel.hpp"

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
  int spare = 0;        // further variants that the diagnosis of one failure may compile

  // The case, with the variant's value for each key that would otherwise need other code.
  [[nodiscard]] Case fitted(const Variant& variant, Case c) const;
  // Whether it runs on code that is compiled.
  [[nodiscard]] bool is_cheap(const Case& c) const;
};

// Whether the property's cases differ from all others in a way that compilers specialise on.
bool has_own_variants(std::string_view property);

// True for any case of a kernel without variants.
bool is_cheap(const Kernel& kernel, const Case& c);

// Bounds the compilations of one diagnosis.
class CompileAllowance {
 public:
  explicit CompileAllowance(const Kernel& kernel);

  // Whether it is compiled, also as one that `admits` has let through.
  [[nodiscard]] bool is_cheap(const Case& c) const;
  // Whether the case may run. One that must compile uses up some of the allowance.
  bool admits(const Case& c);

 private:
  Variants compiled_;
};

}  // namespace attncheck::inline harness

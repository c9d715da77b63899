// Bounds what the diagnosis of one failure may compile.
#pragma once

#include <functional>

#include "properties/generate/variants.hpp"
#include "properties/trial.hpp"
#include "runner/variants/compiler.hpp"

namespace attncheck::inline runner {

// It admits every case of a kernel without variants.
class CompileAllowance {
 public:
  // The kernel must outlive it.
  CompileAllowance(const Kernel& kernel, const Execution& execution);

  // Whether the case may run. Code that it lacks is compiled on all cores, if the allowance holds.
  bool admits(const Case& c);
  // Shrinks among the cases that need no compilation first, and then as far as the allowance goes.
  // Whatever follows has a whole allowance again.
  Case shrink(const Case& c, const std::function<bool(const Case&)>& fails);

 private:
  int64_t pieces_lacking(const Case& c);
  void add(const Case& c);

  Variants compiled_;  // with what was admitted
  Compiler compiler_;
  int64_t used_ = 0;
};

}  // namespace attncheck::inline runner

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
  // The kernel must outlive it. Without `may_compile` it admits only what is compiled already.
  CompileAllowance(const Kernel& kernel, const Execution& execution, bool may_compile);

  // The cases that will probably come next, in their order. Cores that one case's code leaves idle
  // compile theirs. That saves time, and changes no answer.
  void expect(std::vector<Case> cases) { expected_ = std::move(cases); }
  // Whether the case may run: it is prepared, if the allowance holds the code that it lacks.
  bool admits(const Case& c);
  // Compiles the code that the case lacks, without a charge.
  void prepare(const Case& c);
  // Shrinks among the cases that need no compilation first, and then as far as the allowance goes.
  // Whatever follows has a whole allowance again.
  Case shrink(const Case& c, const std::function<bool(const Case&)>& fails);

 private:
  Code code_lacking(const Case& c);
  int64_t pieces_lacking(const Case& c);
  void add(const Case& c);

  const Kernel& kernel_;
  int cores_;
  Variants compiled_;  // with what was admitted
  Compiler compiler_;
  std::vector<Case> expected_;
  Code ahead_;  // compiled, whether or not it was admitted
  int64_t used_ = 0;
};

}  // namespace attncheck::inline runner

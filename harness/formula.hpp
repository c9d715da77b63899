// Operators that a user's PyTorch function defines. The function runs in workers of its own, which
// give each value with its error bound. docs/formulas.md has the interface and the error model.
#pragma once

#include <string>
#include <vector>

#include "reference/operator.hpp"

namespace attncheck::inline harness {

struct Formula : Operator {
  using Operator::Operator;

  std::string source;  // as `--op` names it; empty where only a stored run tells of it
  // The built-in operator whose signature it borrows, and whose kernels it takes; or null.
  const Operator* like = nullptr;
  std::vector<std::string> options;  // the opt-in ones that it reads
  std::vector<std::string> results;  // the outputs and statistics that it returns
};

// Null for any other operator.
const Formula* formula_of(const Operator& op);

// The name of the operator that `--op` means. A formula, as in my.py:function, is loaded and added
// to the operators. Call it before any case runs. Throws UsageError and EnvironmentError.
std::string load_operator(const std::string& text, const std::string& executable);

// Adds a formula of which a stored run has only the signature, unless it is known already. Its
// cases can be read, but not evaluated. Throws UsageError if its name has another signature.
void add_stored_formula(const Signature& signature);

}  // namespace attncheck::inline harness

// Evaluates a fast operator, which is written for one head of one sequence.
#pragma once

#include <map>
#include <string>

#include "reference/linear/scan/fast_operators.hpp"
#include "reference/linear/scan/scan.hpp"

namespace attncheck::linear {

// A tensor with tokens has one in each row. A state is [dv, d]; anything else is one row.
struct Slice {
  const Case& c;
  int64_t head;
  int64_t tokens;
  Tape tape;
  Likeness likeness;
  std::map<std::string, Var> inputs;
  std::map<std::string, Var> outputs;

  // None where the case does not have it.
  Var operator[](const std::string& name) const;
  Var constant(double value);
  void give(const std::string& name, Var x) { outputs[name] = x; }
  [[nodiscard]] const Format& output_format() const;
};

}  // namespace attncheck::linear

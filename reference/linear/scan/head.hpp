// Runs a fast operator on every head of every sequence, and puts the results together.
#pragma once

#include <map>
#include <string>

#include "reference/linear/scan/scan.hpp"
#include "reference/operator.hpp"

namespace attncheck::linear {

// `scan`, or a wrong one that stands for a kernel's mistake.
using ScanFunction = Scanned (*)(Scan);

// One head of one sequence. A tensor with tokens has one in each row. A state is [dv, d]; anything
// else is one row.
struct Head {
  const Case& c;
  int64_t index;
  int64_t tokens;
  ScanFunction scan_function;
  Tape tape;
  EqualTokens ids;
  std::map<std::string, Var> inputs;
  std::map<std::string, Var> outputs;

  // An input, or none where the case does not have it.
  Var operator[](const std::string& name) const;
  Var constant(double value) { return tape.leaf(filled(tokens, 1, value)); }
  [[nodiscard]] Scanned scan(Scan s) const;
  void set_output(const std::string& name, Var x) { outputs[name] = x; }
  [[nodiscard]] const Format& output_format() const { return info(c.dtype(c.operand("o"))).format; }
};

using FastOperator = void (*)(Head&);

Expectations evaluate_heads(FastOperator fast, ScanFunction scan_function, const Case& c,
                            const Arrays& inputs, const Numerics& numerics, int threads);

}  // namespace attncheck::linear

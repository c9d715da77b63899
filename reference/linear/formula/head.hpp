// What a formula sees of a case: one head of one sequence.
#pragma once

#include <string>

#include "fixtures/case.hpp"
#include "reference/linear/formula/autodiff.hpp"

namespace attncheck::linear_plain {

// Arrays are in the order of the signature and padded to the full length. So layouts, `varlen` and
// `transposed_state` change only how a kernel's tensors are stored, and nothing here.
struct Head {
  const Case& c;
  const Arrays& inputs;
  Arrays& results;
  int64_t sequence;
  int64_t index;   // among the heads of the output
  int64_t tokens;  // of this sequence
  Tape tape;

  // Whether an option is `yes`, and whether the case has an input.
  [[nodiscard]] bool option(const std::string& name) const { return c.text(name) == "yes"; }
  [[nodiscard]] bool has(const std::string& name) const { return inputs.contains(name); }

  // This head's part of an input, at token t if the input has tokens.
  Var operator()(const std::string& name, int64_t t = 0);
  // 0 unless the case gives one. A suffix tells gsa's two states apart.
  Var initial_state(const std::string& suffix = "");

  void output(int64_t t, const Var& o);
  void final_state(const Var& state, const std::string& suffix = "");
};

using Formula = void (*)(Head&);

// Every output and wanted gradient. Heads and sequences that share an input add up its gradient.
Arrays on_every_head(Formula formula, const Case& c, const Arrays& inputs);

}  // namespace attncheck::linear_plain

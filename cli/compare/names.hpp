// Tells which of an operator's tensors a name in a file stands for.
#pragma once

#include "fixtures/files/tensor_file.hpp"
#include "fixtures/signature.hpp"

namespace attncheck {

struct Named {
  std::map<std::string, Stored> operands;  // by the signature's names
  std::vector<std::string> unknown;
};

std::string lower_case(std::string text);
// In lower case and without its prefix: "scale" for "layer3.attn.Scale".
std::string last_word(const std::string& name);

// Null for a name that is none of the operator's.
const Operand* recognise(const Signature& signature, const std::string& name);

// Throws UsageError where two tensors claim one name.
Named name_tensors(const Signature& signature, const std::vector<Stored>& tensors);

}  // namespace attncheck

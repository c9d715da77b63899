// Tells which of an operator's tensors a name in a file stands for.
#pragma once

#include "fixtures/files/tensor_file.hpp"
#include "fixtures/signature.hpp"

namespace attncheck {

using Spellings = std::map<std::string, std::vector<std::string>>;

// The libraries' names for tensors and options. They come from python/attncheck/spellings.json, so
// a name means the same in a file as in a function's parameters.
struct LibrarySpellings {
  Spellings aliases;  // for each of our names, the others, in lower case
  Spellings tuples;   // for a name such as window_size, the options that it holds
  std::map<std::string, std::string> true_means;  // for is_causal, the choice that True stands for
};

const LibrarySpellings& library_spellings();

struct NamedTensors {
  std::map<std::string, FileTensor> operands;  // by the signature's names
  std::vector<std::string> unknown;
};

std::string lower_case(std::string text);
// In lower case and without its prefix: "scale" for "layer3.attn.Scale".
std::string last_word(const std::string& name);

// Null for a name that is none of the operator's.
const Operand* recognise(const Signature& signature, const std::string& name);

// Throws UsageError where two tensors claim one name.
NamedTensors name_tensors(const Signature& signature, const std::vector<FileTensor>& tensors);

}  // namespace attncheck

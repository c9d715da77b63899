// Where FlashInfer cannot make a TMA descriptor for a tensor, it launches its kernel all the same.
#include "runner/variants/unsafe_cases.hpp"

#include "fixtures/text.hpp"

namespace attncheck::inline runner {

void rule_out_unsafe_cases(Kernel& kernel, const std::string& compiler) {
  const std::string note =
      "empty, broadcast or misaligned tensors, on which FlashInfer can take a GPU down";
  const Signature& signature = kernel.op->signature;
  if (compiler != "flashinfer" || signature.name != "softmax_attention" ||
      contains(kernel.notes, note))
    return;
  for (const Clause& x : parse_where(signature, "aligned=1 broadcast=0 b>=1 tq>=1 tk>=1")) {
    kernel.domain.push_back(x);
    kernel.expressible.push_back(x);
  }
  kernel.notes.push_back(note);
}

}  // namespace attncheck::inline runner

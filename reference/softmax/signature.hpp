// The signature of softmax_attention, and the parts of it that cosine_attention shares.
#pragma once

#include "fixtures/signature.hpp"

namespace attncheck {

Signature softmax_signature();

// The dimensions, q, k, v and o.
Signature attention_signature(std::string name);
// The options `mask`, `bias` and `bias_inf`, each with the shapes that are listed, and the tensors.
void add_mask_and_bias(Signature& signature, std::vector<std::string> masks,
                       std::vector<std::string> biases);

}  // namespace attncheck

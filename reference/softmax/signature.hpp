// The signature of softmax_attention, and the parts of it that cosine_attention shares.
#pragma once

#include "fixtures/signature.hpp"

namespace attncheck {

Signature softmax_signature();

// An opt-in option that is a number. The first choice is its default.
Option number_option(std::string name, std::vector<std::string> choices, double least, double most);
Option whole_option(std::string name, std::vector<std::string> choices, double least, double most);
// X_scale, which multiplies an fp8 tensor.
Option scale_option(const std::string& tensor, std::string need);
// The options and tensors of docs/serving.md.
void add_serving(Signature& signature);

// The dimensions, q, k, v and o.
Signature attention_signature(std::string name);
// The options `mask`, `bias` and `bias_inf`, each with the shapes that are listed, and the tensors.
void add_mask_and_bias(Signature& signature, std::vector<std::string> masks,
                       std::vector<std::string> biases);

}  // namespace attncheck

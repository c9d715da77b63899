// The definition of softmax_attention: its plain formula in fp64.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck {

// Gives o, lse, the caches after an append, and the gradients that the case asks for, with 0 for
// the tokens that no sequence uses. `inputs` holds every input of the case; with dropout, `keep` is
// 0 where a weight is dropped. It holds all the scores of a head at once, so it is for small cases.
Arrays softmax_formula(const Case& c, const Arrays& inputs);

}  // namespace attncheck

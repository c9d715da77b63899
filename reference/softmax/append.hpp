// Softmax attention that first rotates the new tokens and appends them to its cache.
#pragma once

#include "reference/operator.hpp"
#include "reference/softmax/pairs.hpp"

namespace attncheck {

// As evaluate_softmax, for a case with append=yes. It gives k_after and v_after too.
Expectations evaluate_appended(const Case& c, const Settings& settings, const Arrays& inputs,
                               const Numerics& numerics, int threads);

}  // namespace attncheck

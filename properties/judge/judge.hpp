// Holds a kernel's tensors against the reference.
#pragma once

#include <map>
#include <optional>

#include "properties/judge/bound.hpp"
#include "properties/result.hpp"

namespace attncheck::inline properties {

struct Judgement {
  std::vector<TensorError> tensors;
  std::vector<Finding> findings;  // at most one for each tensor
  bool weak = false;              // the operator's main output is weak
};

// Judges each tensor that `outputs` holds.
Judgement judge(const Case& c, const Outputs& outputs, const Expectations& expected,
                const Numerics& numerics, int threads = 1);

}  // namespace attncheck::inline properties

// Holds a kernel's tensors against the reference.
#pragma once

#include <map>
#include <optional>

#include "properties/judge/bound.hpp"
#include "properties/result.hpp"

namespace attncheck {

// What a kernel gave. The LSE is in natural logarithms.
struct Outputs {
  Arrays values;
  std::map<std::string, DType> dtypes;
  std::optional<double> lse_empty;
};

struct Judgement {
  std::vector<TensorError> tensors;
  std::vector<Finding> findings;  // at most one for each tensor
  bool weak = false;              // the operator's main output is weak
};

// Judges each tensor that `outputs` holds.
Judgement judge(const Case& c, const Outputs& outputs, const Expectations& expected,
                const Numerics& numerics, int threads = 1);

// As in "[b=0 t=64 h=0 d=7]".
std::string describe_element(const std::string& axes, const Index& shape, int64_t flat);

}  // namespace attncheck

// Softmax attention on whole tensors, with the bound of every result.
#pragma once

#include "reference/operator.hpp"
#include "reference/softmax/pairs.hpp"

namespace attncheck {

// Serves any signature that has some of softmax_attention's tensors.
Expectations evaluate_softmax(const Case& c, const Settings& settings, const Arrays& inputs,
                              const Numerics& numerics, int threads);

// See Operator::work and Operator::future.
double softmax_work(const Case& c);
std::vector<int64_t> softmax_future(const Case& c, const Settings& settings, const Operand& operand,
                                    int64_t query);

}  // namespace attncheck

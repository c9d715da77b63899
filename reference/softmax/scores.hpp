// From a scaled product to the score that enters the softmax, with its error.
#pragma once

#include "reference/softmax/pairs.hpp"
#include "reference/softmax/weights.hpp"

namespace attncheck {

struct Scoring {
  double softcap;
  double bias_variance;  // relative, where a bias may be cast
  double sink_variance;
  Numerics numerics;
};

struct Capped {
  Scalar score;
  Scalar slope;  // its derivative
};

// c tanh(s / c)
Capped cap(const Scalar& s, const Scoring& scoring);

// Adds ALiBi and the bias.
Scalar add_biases(Scalar s, const Query& query, int64_t key, const Scoring& scoring);

Scalar sink_score(const Query& query, const Scoring& scoring);

// Of two numbers whose errors are independent.
Scalar product(const Scalar& a, const Scalar& b);

}  // namespace attncheck

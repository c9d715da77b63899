// Measures of how alike the inputs are. Where they are alike, so are a kernel's rounding errors,
// which then add up and do not average out.
#pragma once

#include <vector>

#include "reference/autodiff/matrix.hpp"

namespace attncheck::linear {

using namespace autodiff;

// ρ for each token: (x·y)² / Σ x²y² over the y of its neighbours. It is about 1 for centred rows,
// and up to their length for rows with a common mean.
Vector overlap(const Matrix& x, const Matrix& y);
// The same over the other tokens of its chunk, of which a distant one may match it. A last chunk
// that is short reaches back into the one before.
Vector chunk_overlap(const Matrix& x, const Matrix& y, int64_t chunk);
inline double mean_of(const Vector& overlap) { return overlap.size() > 0 ? overlap.mean() : 1; }

// A number for each token, counted from 0. Tokens that are equal in all these matrices share one.
using TokenIds = std::vector<int64_t>;
TokenIds token_ids(const std::vector<const Matrix*>& matrices, int64_t tokens);
// How often a token occurs, on average.
double mean_repeats(const TokenIds& ids);

// The chance that two elements other than 0 have the same significand, to bf16's precision. Those
// round alike under a common factor.
double same_significand_chance(const Matrix& x);

}  // namespace attncheck::linear

// An input of one KV head, one token in each row, as a factor of matrix products.
#pragma once

#include <array>

#include "reference/softmax/tiling/lines.hpp"
#include "reference/softmax/tiling/products.hpp"

namespace attncheck::softmax {

struct InputMatrix : InputFacts {
  Grid value;                   // its last pack is filled with 0
  std::vector<double> norm2;    // Σ size² of each row
  std::vector<double> copies;   // of each row, where a cast makes equal rows err alike; else empty
  double smallest = kInfinity;  // |value| that is not 0
  bool has_zeros = false;
  Lines shared_errors;  // see OperandStep
  // For each Form::Kind, times `rough_scale`, where a RoughProduct can use fp32.
  std::array<FloatGrid, 3> rough;
  double rough_scale = 0;

  [[nodiscard]] Range channels() const { return {0, value.columns()}; }
  // For each column: how many elements of a line may share the error of its cast.
  [[nodiscard]] Grid copies_in(const Columns& columns) const {
    return columns.gather([&](int64_t row) { return copies.empty() ? 1 : copies[row]; });
  }
};

// Works out the rest from a factor's values. `rescaled`: the kernel may multiply it by a constant
// and round it again. `computed` is the relative variance of its elements, where they are results
// of the kernel's and no inputs.
void describe(InputMatrix& factor, const Format& own, const Numerics& numerics, bool rescaled,
              double computed);

// Adds what quantising it to int8 does. It holds rows of `whole`, of the sequence `b`, which has
// that many tokens, and of those heads. `centred`: the kernel may first take off the mean over the
// tokens.
void describe_int8(InputMatrix& factor, const Array& whole, int64_t b, int64_t tokens, Range heads,
                   bool centred, const Format& work);

}  // namespace attncheck::softmax

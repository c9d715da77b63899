// An input of one KV head, one token in each row, as a factor of matrix products.
#pragma once

#include <array>

#include "reference/profile.hpp"
#include "reference/softmax/tiling/products.hpp"

namespace attncheck::softmax {

using namespace simd;

inline constexpr double kU = kFp32.u();
inline constexpr double kFlush = kFp32.min_normal;  // a product below it may become 0

// The relative error in the length of each group of each row, where those are unit vectors.
struct Lengths {
  Grid variance;
  Grid bias;
};

// An element's size is |value|, or where a cast can underflow, at least the smallest normal number.
struct InputMatrix {
  Grid value;                  // its last pack is filled with 0
  double floor = 0;            // of sizes
  std::vector<double> norm2;   // Σ size² of each row
  std::vector<double> copies;  // of each row, where a cast makes equal rows err alike; else empty
  double cast_variance = 0;    // relative
  bool rescaled = false;
  double largest = 0;           // size
  double smallest = kInfinity;  // |value| that is not 0
  bool has_zeros = false;
  bool overflows = false;
  Lengths lengths;
  // For each Form::Kind, times `rough_scale`, where a RoughProduct can use fp32.
  std::array<FloatGrid, 3> rough;
  double rough_scale = 0;

  [[nodiscard]] Range channels() const { return {0, value.columns()}; }
  [[nodiscard]] Form form(Form::Kind kind) const { return {.kind = kind, .floor = floor}; }
  [[nodiscard]] int64_t groups() const { return lengths.bias.columns(); }
};

// Works out the rest from a factor's values. `rescaled`: the kernel may multiply it by a constant
// and round it again. `computed` is the relative variance of its elements, where they are results
// of the kernel's and no inputs.
void describe(InputMatrix& factor, const Format& own, const Numerics& numerics, bool rescaled,
              double computed);

// One line with the entries of these columns. Nothing, for no entries.
Grid gather(const std::vector<double>& of_rows, const Columns& columns);

// A line of InputMatrix::copies.
struct Copies {
  explicit Copies(const Grid& gathered) : counts(gathered ? gathered[0] : nullptr) {}
  Pack operator[](int64_t j) const { return counts != nullptr ? counts[j] : splat(1); }

  const Pack* counts;
};

}  // namespace attncheck::softmax

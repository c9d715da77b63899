// What changes in the error model of attention when Q and K are unit vectors that the kernel
// computed. docs/cosine.md derives the terms.
#pragma once

#include "reference/uncertain.hpp"

namespace attncheck {

// The relative variance of each element of x / |x|, for groups of `width` channels.
double normalising_variance(int64_t width, const Numerics& numerics);

// The relative error in the length of each group of each row.
struct Lengths {
  Matrix variance;
  Matrix bias;
};

// With a width of 0 the rows are no unit vectors, and there are no groups.
Lengths length_errors(const Factor& unit, int64_t width, const Numerics& numerics);

// Some rows of Q or K, side by side.
struct UnitRows {
  const Factor& factor;
  const Lengths& lengths;
  std::vector<Range> ranges;
};

// An error in a group's length moves that group's whole part of s = scale · lines · othersᵀ.
void add_length_errors(Lines& s, const UnitRows& lines, const UnitRows& others, double scale);

// Turns g = ds · others into g − y (y·g) for each group y of `lines`. `shift` is one σ of an error
// that moves a whole row of g at once, or empty.
void remove_radial_part(Sums& g, const Lines& ds, const UnitRows& lines, const UnitRows& others,
                        const Matrix& shift, const Numerics& numerics);

}  // namespace attncheck

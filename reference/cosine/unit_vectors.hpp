// What changes in the error model of attention when Q and K are unit vectors that the kernel
// computed. docs/cosine.md derives the terms.
#pragma once

#include "reference/softmax/tiling/tile.hpp"

namespace attncheck::softmax {

// The relative variance of each element of x / |x|, for groups of `width` channels.
double normalising_variance(int64_t width, const Numerics& numerics);

// With a width of 0 the rows are no unit vectors. There are then no groups, and the functions below
// do nothing.
Lengths length_errors(const InputMatrix& unit, int64_t width, const Numerics& numerics);

// An error in a group's length moves that group's whole part of a score.
void add_length_errors(Tile& tile);

// Those of a tile of dS, whose values have taken the place of dP.
struct GradientErrors {
  Grid variance;
  Grid bias;
  Grid ties;
};

// Turns g = dS · tile.across() into g − y (y·g) for each group y of the tile's lines. `shift` is
// one σ of an error that moves a whole row of g at once, or empty.
void remove_radial_part(Sums& g, const Tile& tile, const GradientErrors& errors, const Grid& shift);

}  // namespace attncheck::softmax

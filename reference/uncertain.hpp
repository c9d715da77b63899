// Matrix arithmetic in fp64 that carries, beside each value, how far a kernel's rounding can move
// it. docs/error-model.md derives the terms.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "reference/profile.hpp"

namespace attncheck {

using Matrix = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Vector = Eigen::ArrayXd;

// An intermediate's error is taken to stay within this many σ, where its size matters.
inline constexpr double kReach = 8;

constexpr double square(double x) { return x * x; }
// The relative variance of one rounding.
constexpr double variance_of(const Format& format) { return square(format.u()) / 3; }

struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

// An input, one token in each row, as a factor of matrix products.
struct Factor {
  Matrix value;
  Matrix size;     // |value|, or where a cast can underflow, at least the smallest normal number
  Matrix squared;  // size²
  Vector norm2;    // the sum of each row of `squared`
  Vector copies;   // of each row, where a cast makes equal rows err alike; else 1
  double cast_variance = 0;  // relative
  bool rescaled = false;
  double largest = 0;
  bool overflows = false;
};

// `rescaled`: the kernel may multiply it by a constant and round it again. `computed` is the
// relative variance of its elements, where they are results of the kernel's and no inputs.
Factor make_factor(Matrix value, const Format& own, const Numerics& numerics, bool rescaled,
                   double computed = 0);

// Lines of intermediates, each of which is about to be summed.
struct Lines {
  Matrix value;
  Matrix variance;
  Matrix bias;
  Matrix ties;    // how many elements of its line may share an element's error
  Vector shared;  // a relative variance that is common to a whole line
  bool overflows = false;

  static Lines zeros(int64_t count, int64_t length);
};

// scale · a[lines] · b[ranges]ᵀ, with the ranges side by side.
Lines dot_products(const Factor& a, Range lines, const Factor& b, const std::vector<Range>& ranges,
                   double scale, const Numerics& numerics);

// Adds a rounding of every element to `format`, and raises `ties` where elements round alike.
void round_lines(Lines& x, const Format& format);

struct Sums {
  Matrix value;
  Matrix variance;
  Matrix bias;
  Vector coherence;  // see Expected
  Vector terms;      // how many each line has
  bool overflows = false;
};

// Where a kernel may round partial sums before it adds them up.
enum class Partials { none, anywhere, each_range };

// x · b[ranges].
Sums weighted_sums(const Lines& x, const Factor& b, const std::vector<Range>& ranges,
                   const Numerics& numerics, Partials partials);

}  // namespace attncheck

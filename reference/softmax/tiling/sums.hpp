// Long sums x · b over lines of uncertain terms: O, dQ, dK and dV.
#pragma once

#include "reference/softmax/bounds/long_sums.hpp"
#include "reference/softmax/bounds/ties.hpp"
#include "reference/softmax/tiling/rough_product.hpp"

namespace attncheck::softmax {

struct Sums : Lines {
  std::vector<double> coherence;  // see Expected
  bool overflows = false;
};

struct Term {
  Packed x;
  Pack ties;  // how many elements of its line may share its error
};

class Summation {
 public:
  // The values of the terms are written to `x`, which has a row for each line.
  Summation(Grid& x, const InputMatrix& b, const Columns& columns, const Numerics& numerics);

  // Sets line i to the packs term(j), each of which is asked for once, in order. `shared` is a
  // relative variance that is common to the line.
  template <class MakeTerm>
  void set_line(int64_t i, double shared, MakeTerm term) {
    const int64_t packs = x_.packs();
    const Line line{x_[i], errors_[0], errors_[1]};
    if (!numerics_.bounds) return line.fill(packs, false, [&](int64_t j) { return term(j).x; });
    const double cast_variance = b_.cast_variance;
    const Pack* copies = copies_[0];
    Tally<Pack> tally;
    for (int64_t j = 0; j < packs; ++j) {
      const auto [x, ties] = term(j);
      const Pack variance = tied_variance(x, ties, cast_variance, copies[j]);
      line.set(j, {x.value, variance, x.systematic});
      tally.add(x, variance, max(ties, copies[j]));
    }
    finish_line(i, line, tally, shared);
  }

  [[nodiscard]] Sums sum(Partials where) const;

  [[nodiscard]] bool overflows(double scale) const { return sum_overflows(heaviest_, b_, scale); }

 private:
  void finish_line(int64_t i, Line line, Tally<Pack> lanes, double shared);

  Grid& x_;
  const InputMatrix& b_;
  const Columns& columns_;
  const Numerics& numerics_;
  Grid copies_;
  Grid errors_;  // of one line
  RoughProduct variance_;
  RoughProduct systematic_;
  // Of each line.
  std::vector<double> terms_;
  std::vector<double> shared_;
  std::vector<double> coherence_;
  double heaviest_ = 0;  // the largest Σ |x| of a line
};

}  // namespace attncheck::softmax

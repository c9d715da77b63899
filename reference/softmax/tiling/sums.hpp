// Long sums x · b over lines of uncertain terms: O, dQ, dK and dV.
#pragma once

#include <optional>

#include "reference/softmax/tiling/lines.hpp"
#include "reference/softmax/tiling/rough_product.hpp"

namespace attncheck::softmax {

struct Sums : Lines {
  std::vector<double> coherence;  // see Expected
  bool overflows = false;
};

// Where a kernel may round partial sums before it adds them up.
enum class Partials { none, anywhere, each_range };

struct Term {
  Uncertain x;
  Pack ties;  // how many elements of its line may share its error
};

class Summation {
 public:
  // The values of the terms are written to `x`, which has a row for each line.
  Summation(Grid& x, const InputMatrix& b, const Columns& columns, const Numerics& numerics);

  // Sets the next line to the packs term(j), each of which is asked for once, in order. `shared` is
  // a relative variance that is common to the line.
  template <class MakeTerm>
  void add_line(double shared, MakeTerm term) {
    const int64_t packs = x_.packs();
    const double cast_variance = b_.cast_variance;
    const Copies copies(copies_);
    const Line line{x_[std::ssize(lines_)], weights_[0], weights_[1]};
    if (!variance_ || !bias_) {
      line.fill(packs, false, [&](int64_t j) { return term(j).x; });
      return lines_.push_back({});
    }
    const auto variances = variance_->next_line();
    const auto biases = bias_->next_line();
    Tally tally{};
    for (int64_t j = 0; j < packs; ++j) {
      variances.fetch(j);
      biases.fetch(j);
      const auto [x, own_ties] = term(j);
      // (Σ of n errors that are alike)² ≤ n Σ error².
      const Pack ties = max(own_ties, copies[j]);
      const Pack variance = x.variance * own_ties + cast_variance * square(x.value) * ties;
      line.set(j, {x.value, variance, x.bias});
      tally.size += abs(x.value);
      tally.bias += x.bias;
      tally.terms = abs(x.value) + x.bias != 0 ? tally.terms + 1 : tally.terms;
      tally.variance += variance;
      const auto crowded = ties > kChanceTies;
      tally.crowded = crowded ? tally.crowded + variance : tally.crowded;
      tally.largest_other = crowded ? tally.largest_other : max(tally.largest_other, variance);
    }
    finish_line(line, tally, shared);
  }

  // `also` is one more product with the same factor, which is formed on the way.
  Sums sum(Partials partials, RoughProduct* also = nullptr);

  // Whether a sum can overflow fp32, before a scale that the terms include is applied or after.
  [[nodiscard]] bool overflows(double scale) const;

 private:
  // Up to this many elements share a bin by chance.
  static constexpr double kChanceTies = 3;

  struct Tally {
    Pack size;
    Pack bias;
    Pack terms;
    Pack variance;
    Pack crowded;
    Pack largest_other;
  };
  struct LineSummary {
    double terms;
    double coherence;
    double shared;
  };

  void finish_line(const Line& line, Tally tally, double shared);
  void add_half_sums(Sums& sums, const Grid& span, double interval, const Format& work) const;
  void add_partials(Sums& sums, const Grid& energy, Partials partials) const;

  Grid& x_;
  const InputMatrix& b_;
  const Columns& columns_;
  const Numerics& numerics_;
  Grid copies_;
  Grid weights_;
  std::optional<RoughProduct> variance_;
  std::optional<RoughProduct> bias_;
  std::vector<LineSummary> lines_;
  double heaviest_ = 0;  // the largest Σ |x| of a line
};

}  // namespace attncheck::softmax

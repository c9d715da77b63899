// The errors of a sweep's results beyond those of its inner loops, and where they can overflow.
#include "reference/linear/sweep.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck::linear {
namespace {

// The relative variance of an operand whose errors repeat from token to token.
double shared_variance(const Estimate& x) {
  const double energy = x.value.square().sum();
  return x.run > 1 && energy > 0 ? std::min(x.variance.sum() / energy, 1.0) : 0;
}

double largest_mean_square(const Matrix& rows) {
  return square(largest_norm(rows)) / double(rows.cols());
}

// How much larger a product with q is in a kernel that applies the scale last.
double unscaled(const Scan& s) { return s.scale == 0 ? 1 : std::max(1.0, 1 / std::abs(s.scale)); }

}  // namespace

double largest_norm(const Matrix& rows) {
  return rows.size() > 0 ? std::sqrt(rows.square().rowwise().sum().maxCoeff()) : 0;
}

Sweep::Sweep(const Scan& s, const Estimate& initial, const Pace& pace, const Precision& precision,
             std::vector<Pair> pairs)
    : State(initial, pace, precision), s_(s), pairs_(std::move(pairs)) {}

Reading Sweep::reading(const Estimate& x, Side side, const Matrix* like) const {
  Reading r{.x = &x,
            .side = side,
            .overlap = Vector::Ones(x.value.rows()),
            .out = filled(x.value.rows(), pairs_[0].on(opposite(side)).cols(), 0)};
  for (const Pair& pair : pairs_) {
    r.overlap = r.overlap.max(overlap(like != nullptr ? *like : x.value, pair.on(side)));
  }
  return r;
}

// A score, either written operand, the state and x can each underflow, however little of them the
// decay leaves.
Estimate Sweep::finish(Reading r, bool before_scale) const {
  Tape& tape = *s_.k->tape;
  const Precision& p = precision();
  Estimate& out = r.out;
  const double n = r.x->value.cols();
  const double chunk = std::min<double>(s_.chunk, out.value.rows());
  const double x_norm = largest_norm(r.x->value);
  const Vector x2 = r.x->value.square().rowwise().sum();
  Vector underflow = x2 + n * square(largest());
  double shared = p.operand + shared_variance(*r.x);
  for (const Pair& pair : pairs_) {
    const Matrix& own = pair.on(r.side);
    const Matrix& other = pair.on(opposite(r.side));
    // The scale may be in the scores when they are rounded.
    const double score = before_scale || &other == &s_.q->value ? square(unscaled(s_)) : 1;
    underflow += chunk * ((score + x2) * largest_mean_square(other) +
                          x2 * r.overlap * largest_mean_square(own));
    shared += shared_variance(*pair.k) + shared_variance(*pair.v);
    out.aligned = std::max(out.aligned, mean_overlap(other, other));
    const bool has_q = r.x == s_.q.node || &own == &s_.q->value;
    tape.overflows |= x_norm * largest_norm(own) * (has_q ? unscaled(s_) : 1) > p.format.max;
  }
  tape.overflows |= x_norm * std::sqrt(n) * largest() * unscaled(s_) > kFp32.max;
  tape.check_range(*r.x, p.format);
  out.variance += shared * out.value.square();
  tape.check_range(out, p.format);

  out.variance.colwise() += p.underflow * underflow;
  out.run = double(s_.chunk);
  return std::move(out);
}

Estimate Sweep::last_state() const {
  Tape& tape = *s_.k->tape;
  const Precision& p = precision();
  Estimate state = now();
  double underflow = 1;
  double shared = p.operand;
  double size = largest();
  for (const Pair& pair : pairs_) {
    for (const Estimate* x : {pair.k, pair.v}) {
      underflow += double(s_.chunk) * largest_mean_square(x->value);
      shared += shared_variance(*x);
      tape.check_range(*x, p.format);
      if (x == s_.q.node) size *= unscaled(s_);
    }
  }
  // eᵍ itself may be flushed to 0.
  state.variance +=
      shared * state.value.square() + p.underflow * underflow + kFlushVariance * square(largest());
  tape.overflows |= size * (1 + kReach * std::sqrt(p.operand)) > p.format.max;
  return state;
}

}  // namespace attncheck::linear

// The errors of a chunk's triangular solve.
#include "reference/linear/feedback.hpp"

#include <algorithm>
#include <utility>

namespace attncheck::linear {
namespace {

// Of the right-hand side, the inverse and their product.
constexpr double kSolveRoundings = 3;
// The inverse mixes about this many tokens into each.
constexpr double kSolveSpan = 16;

}  // namespace

void Feedback::read(State& state, int64_t t) {
  state.read(reading, t);
  const Precision& p = state.precision();
  const auto fresh = state.fresh().transpose();
  carried.row(t) = (reading.out.variance.row(t) - fresh).max(0) / reading.overlap[t];
  written.value.row(t) = reading.out.value.row(t);
  written.variance.row(t) = kSolveRoundings * (fresh.max(p.operand * opening.row(t)) +
                                               p.operand * sizes.row(t) + p.underflow);
  reading.out.variance.row(t) += written.variance.row(t) - fresh;
}

Matrix solve_sizes(const Matrix& own, const Matrix& passed, const Pace& pace, Direction direction) {
  Matrix sizes = own;
  Vector running = Vector::Zero(own.cols());
  for (int64_t step = 0; step < own.rows(); ++step) {
    const int64_t t = token_at(direction, step, own.rows());
    const double kept2 = square(pace.kept.row(t).maxCoeff());
    if (direction == Direction::forward) running *= kept2;
    sizes.row(t) += running.transpose();
    running += (passed.row(t).transpose() - running) / kSolveSpan;
    if (direction == Direction::backward) running *= kept2;
  }
  return sizes;
}

// A chunk reads the state as it found it, however much of that its tokens erase. Only the first
// state can be far larger than those that follow. Where it shares a mean with x, what is read
// exceeds its terms, and is a right-hand side like any other.
Feedback make_feedback(const Scan& s, const State& state, Reading reading, Matrix sizes,
                       const Pace& pace, Direction direction) {
  const Matrix& x = reading.x->value;
  const Matrix zero = Matrix::Zero(sizes.rows(), sizes.cols());
  Matrix opening = zero;
  Matrix excess = zero;
  const Matrix& first = state.now().value;
  Vector left = Vector::Ones(x.cols());
  for (int64_t step = 0; step < std::min(s.chunk, x.rows()); ++step) {
    const int64_t t = token_at(direction, step, x.rows());
    if (direction == Direction::forward && s.is_delta()) left *= pace.decay(t, x.cols());
    const Matrix terms = first.rowwise() * (left.transpose() * x.row(t));
    opening.row(t) = terms.square().rowwise().sum().transpose();
    const double together = terms.rowwise().sum().square().sum();
    const double apart = opening.row(t).sum();
    if (together > apart) excess.row(t) = opening.row(t) * (together / apart - 1);
    if (direction == Direction::backward || !s.is_delta()) left *= pace.decay(t, x.cols());
  }
  // The delta rule's forward pass has it only in the product with the inverse, whose diagonal is 1.
  const bool own = direction == Direction::backward || !s.is_delta();
  sizes += solve_sizes(own ? excess : zero, excess, pace, direction);
  return {std::move(reading), std::move(sizes), std::move(opening), exact(zero), zero};
}

// The inverse's is one among the solve's roundings and that of v itself.
void add_solve_overlap(Reading& reading, const Matrix& v) {
  reading.overlap +=
      (overlap(reading.x->value, v) - reading.overlap).max(0) / (kSolveRoundings + 1);
}

Matrix unerased_sums(const Scan& s, const Pace& pace, Direction direction, const Matrix& x,
                     const Matrix& k, const Matrix& v) {
  // A term that fades at this rate counts for 3/2 chunks where terms add up, and 3/4 in energy.
  const double fading = 1 - 2 / (3 * double(s.chunk));
  Matrix state = Matrix::Zero(v.cols(), k.cols());
  Matrix sums(v.rows(), v.cols());
  for (int64_t step = 0; step < v.rows(); ++step) {
    const int64_t t = token_at(direction, step, v.rows());
    const Vector decay = fading * pace.decay(t, k.cols());
    for (int64_t j = 0; j < v.cols(); ++j) {
      state.row(j) += v(t, j) * k.row(t);
      sums(t, j) = (state.row(j) * x.row(t)).sum();
      state.row(j) *= decay.transpose();
    }
  }
  return sums;
}

}  // namespace attncheck::linear

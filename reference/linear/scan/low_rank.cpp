// Finds the sizes of what a chunk's triangular solve rounds, for the terms in bounds/solve.hpp.
#include "reference/linear/scan/low_rank.hpp"

#include <algorithm>
#include <utility>

#include "fixtures/parallel.hpp"
#include "reference/linear/bounds/solve.hpp"

namespace attncheck::linear {
namespace {

// The inverse mixes about this many tokens into each.
constexpr double kSolveSpan = 16;

bool starts_from_v(const State& state) {
  return state.s.is_delta() && state.growth.direction == Direction::forward;
}

// Adds to each token's `rhs2` the squares of the right-hand sides that reach it: the recent ones,
// times `weights` if there are any, and its own. squares(step) gives those of one step. The delta
// rule's forward pass has a token's own only in the product with the inverse, whose diagonal is 1.
template <class Squares>
void add_rhs2(Matrix& rhs2, const State& state, const Vector& weights, Squares squares) {
  const ErrorGrowth& growth = state.growth;
  const double own_weight = starts_from_v(state) ? 0 : 1;
  Vector recent = Vector::Zero(rhs2.cols());
  Vector own(rhs2.cols());
  for (int64_t step = 0; step < growth.tokens(); ++step) {
    const int64_t t = growth.token_at(step);
    const double decay2 = square(growth.decays->slowest[t]);
    const double before = growth.direction == Direction::forward ? decay2 : 1;
    const double after = growth.direction == Direction::forward ? 1 : decay2;
    own = squares(step);
    rhs2.row(t) += own_weight * own + (weights.size() > 0 ? weights[t] : 1) * (before * recent);
    recent = (before * recent + (own - before * recent) * (1 / kSolveSpan)) * after;
  }
}

// A chunk reads the state as it found it, however much of that its tokens erase. Only the initial
// state can be far larger than those that follow. Where it shares a mean with a, what is read
// exceeds its terms, and is a right-hand side like any other.
void add_initial_state(LowRank& y, const State& state) {
  const Matrix& initial = state.now.value;
  const int64_t steps = std::min(state.s.chunk, state.growth.tokens());
  y.initial2 = Matrix::Zero(steps + 1, initial.rows());
  Vector excess = Vector::Zero(steps + 1);
  Vector left = Vector::Ones(initial.cols());
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t t = state.growth.token_at(step);
    const auto decay = state.growth.decays->at(t, initial.cols());
    if (starts_from_v(state)) left *= decay;
    const Vector a = left * y.readout.x->value.row(t);
    double together = 0;
    for (int64_t j = 0; j < initial.rows(); ++j) {
      y.initial2(step, j) = (initial.row(j) * a).square().sum();
      together += square((initial.row(j) * a).sum());
    }
    // Strong gates can make the terms' squares underflow before that of their sum.
    const double apart = y.initial2.row(step).sum();
    if (together > apart && apart > 0) excess[step] = together / apart - 1;
    if (!starts_from_v(state)) left *= decay;
  }
  add_rhs2(y.rhs2, state, {}, [&](int64_t step) {
    return excess[std::min(step, steps)] * y.initial2.row(std::min(step, steps));
  });
}

}  // namespace

void LowRank::solve(const State& state, int64_t t, Range channels, const Vector& fresh) {
  const Precision p = state.precision;
  const double apart = 1 / readout.overlap[t];
  const double* initial = initial2_at(state.growth, t).data() + channels.begin;
  const int64_t first = t * rhs2.cols() + channels.begin;
  Estimate& y = readout.out;
#pragma omp simd
  for (int64_t j = 0; j < channels.size(); ++j) {
    const int64_t at = first + j;
    inherited(at) = larger(y.variance(at) - fresh[j], 0.0) * apart;
    written.value(at) = y.value(at);
    written.variance(at) = solve_variance(fresh[j], initial[j], rhs2(at), p);
    y.variance(at) += written.variance(at) - fresh[j];
  }
  if (!starts_from_v(state)) return;

  // The delta rule writes v + y. An error that all channels' gates share scales y, and is not
  // erased.
  const double shared = shared_noise[t];
#pragma omp simd
  for (int64_t at = first; at < first + channels.size(); ++at) {
    written.variance(at) += shared * square(written.value(at));
    written.set(at, corrected_value(written.at(at), state.s.v->at(at), p));
  }
}

Matrix LowRank::term_squares(const Matrix& y, const ErrorGrowth& growth) const {
  Matrix squares(y.rows(), y.cols());
  for_rows(y.rows(), y.cols(),
           [&](int64_t t) { squares.row(t) = y.row(t).square().max(initial2_at(growth, t)); });
  return squares;
}

LowRank start_low_rank(const State& state, Readout readout, const Matrix& rhs) {
  const Scan& s = state.s;
  const ErrorGrowth& growth = state.growth;
  const int64_t dv = state.now.value.rows();
  LowRank y{.readout = std::move(readout),
            .rhs2 = zeros(growth.tokens(), dv),
            .initial2 = Matrix::Zero(1, dv),
            .written = unset(growth.tokens(), dv),
            .inherited = Matrix(growth.tokens(), dv)};
  if (starts_from_v(state)) {
    y.shared_noise = growth.noise.rowwise().minCoeff();
    const Vector keys = squared_norms(s.k->value);
    add_rhs2(y.rhs2, state, squared_norms(s.a->value),
             [&](int64_t t) { return keys[t] * s.v->value.row(t).square(); });
  } else {
    add_rhs2(y.rhs2, state, {},
             [&](int64_t step) { return rhs.row(growth.token_at(step)).square(); });
  }
  if (state.now.value.abs().maxCoeff() > 0) add_initial_state(y, state);
  return y;
}

Matrix right_hand_sides(const Scan& s, const ErrorGrowth& growth, const Matrix& x, const Matrix& k,
                        const Matrix& v) {
  constexpr int kChannels = 16;  // of v in one task, so that they and their sums stay in registers
  using Channels = Eigen::Array<double, 1, kChannels>;
  // A term that fades at this rate counts for 3/2 chunks where terms add up, and 3/4 in squares.
  const double fading = 1 - 2 / (3 * double(s.chunk));
  Matrix sums(v.rows(), v.cols());
  const int threads = v.size() > 8 * kBlockElements ? LoopThreads::count() : 1;
  parallel_for(ceil_div(v.cols(), kChannels), threads, [&](int64_t task) {
    const int64_t first = task * kChannels;
    const int64_t count = std::min<int64_t>(kChannels, v.cols() - first);
    std::vector<Channels> state(k.cols(), Channels::Zero());
    Channels value = Channels::Zero();
    for (int64_t step = 0; step < v.rows(); ++step) {
      const int64_t t = growth.token_at(step);
      // The decay is that of the token before.
      const auto decay =
          growth.decays->at(growth.token_at(std::max<int64_t>(step - 1, 0)), k.cols());
      value.head(count) = v.row(t).segment(first, count);
      Channels sum = Channels::Zero();
      for (int64_t i = 0; i < k.cols(); ++i) {
        state[i] = fading * decay[i] * state[i] + k(t, i) * value;
        sum += x(t, i) * state[i];
      }
      sums.row(t).segment(first, count) = sum.head(count);
    }
  });
  return sums;
}

}  // namespace attncheck::linear

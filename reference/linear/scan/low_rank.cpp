// The errors of a chunk's triangular solve.
#include "reference/linear/scan/low_rank.hpp"

#include <algorithm>
#include <utility>

#include "fixtures/parallel.hpp"

namespace attncheck::linear {
namespace {

// Of the right-hand side, the inverse and their product.
constexpr double kSolveRoundings = 3;
// The inverse mixes about this many tokens into each.
constexpr double kSolveSpan = 16;

bool starts_from_v(const State& state) {
  return state.s.is_delta() && state.pace.direction == Direction::forward;
}

// Adds to each token's sizes the squares of the right-hand sides that reach it: the recent ones,
// times `reach`, and with `own` its own. squares(step, row) gives those of a step.
template <class Squares>
void add_solve_sizes(Matrix& sizes, const Pace& pace, bool own, const Vector& reach,
                     Squares squares) {
  const int64_t dv = sizes.cols();
  Matrix rows = Matrix::Zero(2, dv);
  double* running = row_of(rows, 0);
  double* passed = row_of(rows, 1);
  const double own_share = own ? 1 : 0;
  for (int64_t step = 0; step < pace.tokens(); ++step) {
    const int64_t t = pace.token_at(step);
    const double kept2 = square(pace.decays->slowest[t]);
    const double before = pace.direction == Direction::forward ? kept2 : 1;
    const double after = pace.direction == Direction::forward ? 1 : kept2;
    const double weight = reach.size() > 0 ? reach[t] : 1;
    double* out = row_of(sizes, t);
    squares(step, Eigen::Map<Vector>(passed, dv));
#pragma omp simd
    for (int64_t j = 0; j < dv; ++j) {
      const double recent = running[j] * before;
      out[j] += own_share * passed[j] + weight * recent;
      running[j] = (recent + (passed[j] - recent) / kSolveSpan) * after;
    }
  }
}

// A chunk reads the state as it found it, however much of that its tokens erase. Only the first
// state can be far larger than those that follow. Where it shares a mean with x, what is read
// exceeds its terms, and is a right-hand side like any other.
void add_opening(Feedback& y, const State& state) {
  const Pace& pace = state.pace;
  const Matrix& first = state.now.value;
  const Matrix& kept = pace.decays->kept;
  const int64_t steps = std::min(state.s.chunk, pace.tokens());
  y.opening = Matrix::Zero(steps + 1, first.rows());
  Vector excess = Vector::Zero(steps + 1);
  Vector left = Vector::Ones(first.cols());
  const auto decay = [&](int64_t t) {
    if (kept.cols() == 1) {
      left *= kept(t, 0);
    } else {
      left *= kept.row(t).transpose();
    }
  };
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t t = pace.token_at(step);
    if (starts_from_v(state)) decay(t);
    const Vector x = left * y.reading.x->value.row(t).transpose();
    double together = 0;
    double apart = 0;
    for (int64_t j = 0; j < first.rows(); ++j) {
      const auto [total, energy] = sums_along<2>(x.size(), [&](auto at) {
        const auto term = at(row_of(first, j)) * at(x.data());
        return std::array{term, term * term};
      });
      y.opening(step, j) = energy;
      together += square(total);
      apart += energy;
    }
    // Strong gates can make the terms' squares underflow before that of their sum.
    if (together > apart && apart > 0) excess[step] = together / apart - 1;
    if (!starts_from_v(state)) decay(t);
  }
  // The delta rule's forward pass has it only in the product with the inverse, whose diagonal is 1.
  add_solve_sizes(y.sizes, pace, !starts_from_v(state), {}, [&](int64_t step, auto row) {
    row = excess[std::min(step, steps)] * y.opening.row(std::min(step, steps)).transpose();
  });
}

}  // namespace

void Feedback::solve(const State& state, int64_t t, Range channels, const double* fresh) {
  const auto own = [&](auto& all) { return row_of(all, t) + channels.begin; };
  const double operand = state.precision.operand;
  const double underflow = state.precision.underflow;
  const double apart = 1 / reading.overlap[t];
  const double* first = opening_at(state.pace, t) + channels.begin;
  const double* size = own(sizes);
  const double* y = own(reading.out.value);
  double* y_variance = own(reading.out.variance);
  double* taken = own(carried);
  double* value = own(written.value);
  double* variance = own(written.variance);
  const int64_t count = channels.size();
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    taken[j] = larger(y_variance[j] - fresh[j], 0.0) * apart;
    value[j] = y[j];
    variance[j] =
        kSolveRoundings * (larger(fresh[j], operand * first[j]) + operand * size[j] + underflow);
    y_variance[j] += variance[j] - fresh[j];
  }
  if (!starts_from_v(state)) return;

  // The delta rule writes v + y. An error that all channels' gates share scales y, and is not
  // erased.
  const double* v = own(state.s.v->value);
  const double* v_variance = own(state.s.v->variance);
  const double shared = gates_share[t];
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    const double variances = variance[j] + shared * square(y[j]) + v_variance[j];
    variance[j] = cancelled_variance(y[j], v[j], variances, operand);
    value[j] += v[j];
  }
}

Feedback make_feedback(const State& state, Reading reading, const Matrix& sums) {
  const Scan& s = state.s;
  const Pace& pace = state.pace;
  const int64_t dv = state.now.value.rows();
  Feedback y{.reading = std::move(reading),
             .sizes = zeros(pace.tokens(), dv),
             .opening = Matrix::Zero(1, dv),
             .written = unset(pace.tokens(), dv),
             .carried = Matrix(pace.tokens(), dv)};
  if (starts_from_v(state)) {
    y.gates_share = pace.noise.rowwise().minCoeff();
    const Vector keys = row_energies(s.k->value);
    add_solve_sizes(y.sizes, pace, false, row_energies(s.a->value), [&](int64_t t, auto row) {
      row = keys[t] * s.v->value.row(t).transpose().square();
    });
  } else {
    add_solve_sizes(y.sizes, pace, true, {}, [&](int64_t step, auto row) {
      row = sums.row(pace.token_at(step)).transpose().square();
    });
  }
  if (state.now.value.abs().maxCoeff() > 0) add_opening(y, state);
  return y;
}

Matrix term_sizes(const Feedback& feedback, const Matrix& y, const Pace& pace) {
  Matrix sizes(y.rows(), y.cols());
  for_rows(y.rows(), y.cols(), [&](int64_t t) {
    const Eigen::Map<const Vector> first(feedback.opening_at(pace, t), y.cols());
    flat(sizes, {t, t + 1}) = flat(y, {t, t + 1}).square().max(first);
  });
  return sizes;
}

// The inverse's is one among the solve's roundings and that of v itself.
void add_solve_overlap(Reading& reading, const Vector& with_v) {
  reading.overlap += (with_v - reading.overlap).max(0) / (kSolveRoundings + 1);
}

Matrix unerased_sums(const Scan& s, const Pace& pace, const Matrix& x, const Matrix& k,
                     const Matrix& v) {
  constexpr int64_t kChannels = 32;  // of v, in one task
  // A term that fades at this rate counts for 3/2 chunks where terms add up, and 3/4 in energy.
  const double fading = 1 - 2 / (3 * double(s.chunk));
  Matrix sums(v.rows(), v.cols());
  const int threads = v.size() > 8 * kBlockElements ? LoopThreads::count() : 1;
  parallel_for(parts_in(v.cols(), kChannels), threads, [&](int64_t task) {
    const int64_t first = task * kChannels;
    const int64_t count = std::min(kChannels, v.cols() - first);
    PackedRows state(count, k.cols());
    struct Factors {
      Pack x, k, decay;
    };
    std::vector<Factors> factors(parts_in(k.cols(), kLanes));
    std::array<double, kChannels> values{};
    std::array<double, kChannels> found{};
    for (int64_t step = 0; step < v.rows(); ++step) {
      const int64_t t = pace.token_at(step);
      // The decay is that of the token before.
      const int64_t before = pace.token_at(std::max<int64_t>(step - 1, 0));
      for (int64_t i = 0; i < std::ssize(factors); ++i) {
        factors[i] = {row_pack(x, t, i), row_pack(k, t, i),
                      fading * channel_pack(pace.decays->kept, before, i)};
      }
      std::copy_n(row_of(v, t) + first, count, values.begin());
      state.update(found.data(), [&values, f = factors.data()](int64_t j, int64_t i, Pack& cell) {
        cell = f[i].decay * cell + values[j] * f[i].k;
        return cell * f[i].x;
      });
      std::copy_n(found.begin(), count, row_of(sums, t) + first);
    }
  });
  return sums;
}

}  // namespace attncheck::linear

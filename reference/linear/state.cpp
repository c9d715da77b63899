// The inner loops of a scan.
#include "reference/linear/state.hpp"

#include <algorithm>
#include <cmath>

namespace attncheck::linear {
namespace {

// A term is rounded this often on its way into a chunk's sum: k eᵍ and q·k.
constexpr double kWriteRoundings = 2;

}  // namespace

State::State(const Estimate& initial, const Pace& pace, const Precision& precision)
    : pace_(pace),
      precision_(precision),
      now_(initial),
      energies_{Matrix::Zero(pace.kept.rows(), initial.value.cols()),
                Matrix::Zero(pace.kept.rows(), initial.value.cols())},
      fresh_(initial.value.rows()),
      peaks_(Vector::Zero(initial.value.cols())),
      scratch_(3, std::max(initial.value.rows(), initial.value.cols())) {
  now_.variance += precision.operand * now_.value.square();
}

double State::largest() const {
  return std::max(std::sqrt(peaks_.maxCoeff()), now_.value.abs().maxCoeff());
}

void State::decay(int64_t t) {
  const int64_t dv = now_.value.rows();
  const int64_t d = now_.value.cols();
  double* kept = &scratch_(0, 0);
  double* retained = &scratch_(1, 0);
  double* noise = &scratch_(2, 0);
  for (int64_t i = 0; i < d; ++i) {
    const int64_t gate = std::min(i, pace_.kept.cols() - 1);
    kept[i] = pace_.kept(t, gate);
    retained[i] = square(kept[i]) * pace_.retained[t];
    noise[i] = square(kept[i]) * pace_.noise(t, gate);
  }
  double* value2 = &energies_.value2(t, 0);
  double* variance = &energies_.variance(t, 0);
  double* peaks = peaks_.data();
  const double share = 1 / double(dv);
  for (int64_t j = 0; j < dv; ++j) {
    double* s = &now_.value(j, 0);
    double* w = &now_.variance(j, 0);
#pragma omp simd
    for (int64_t i = 0; i < d; ++i) {
      const double s2 = square(s[i]);
      peaks[i] = s2 > peaks[i] ? s2 : peaks[i];
      value2[i] += share * s2;
      variance[i] += share * w[i];
      w[i] = retained[i] * w[i] + noise[i] * s2;
      s[i] *= kept[i];
    }
  }
}

void State::write(const Estimate& k, const Estimate& v, int64_t t) {
  const int64_t d = now_.value.cols();
  const double* key = &k.value(t, 0);
  double* by_value2 = &scratch_(0, 0);
  double* by_variance = &scratch_(1, 0);
  for (int64_t i = 0; i < d; ++i) {
    const double variance = k.variance(t, i) + precision_.underflow;
    by_value2[i] = kWriteRoundings * precision_.operand * square(key[i]) + variance;
    by_variance[i] = square(key[i]) + variance;
  }
  for (int64_t j = 0; j < now_.value.rows(); ++j) {
    const double value = v.value(t, j);
    const double value2 = pace_.ties[t] * square(value);
    const double variance = pace_.ties[t] * (v.variance(t, j) + precision_.underflow);
    double* s = &now_.value(j, 0);
    double* w = &now_.variance(j, 0);
#pragma omp simd
    for (int64_t i = 0; i < d; ++i) {
      s[i] += key[i] * value;
      w[i] += by_value2[i] * value2 + by_variance[i] * variance;
    }
  }
}

void State::leak(const Estimate& k, const Matrix& variance, int64_t t, bool undecayed) {
  const double slowest = undecayed ? 1 : pace_.kept.row(t).maxCoeff();
  auto key2 = scratch_.row(0).head(now_.value.cols());
  auto faster = scratch_.row(1).head(now_.value.cols());
  key2 = k.value.row(t).square();
  faster = 0;
  if (pace_.kept.cols() > 1 && slowest > 0) faster = 1 - (pace_.kept.row(t) / slowest).square();
  for (int64_t j = 0; j < now_.value.rows(); ++j) {
    const auto written = variance(t, j) * key2;
    now_.variance.row(j) = (now_.variance.row(j) + written * faster).max(written);
  }
}

void State::read(Reading& reading, int64_t t) {
  const int64_t d = now_.value.cols();
  const double* x = &reading.x->value(t, 0);
  double* by_value2 = &scratch_(0, 0);
  double* by_variance = &scratch_(1, 0);
  const double recent = reading.side == Side::key ? pace_.recent[t] : 1;
  const double alike = 1 + (reading.overlap[t] - 1) * recent;
  for (int64_t i = 0; i < reading.x->value.cols(); ++i) {
    const double variance = reading.x->variance(t, i);
    by_value2[i] = precision_.operand * square(x[i]) + variance;
    by_variance[i] =
        alike * (reading.size2.size() > 0 ? reading.size2(t, i) : square(x[i])) + variance;
  }
  double* out = &reading.out.value(t, 0);
  double* out_variance = &reading.out.variance(t, 0);
  for (int64_t j = 0; j < now_.value.rows(); ++j) {
    const double* s = &now_.value(j, 0);
    const double* w = &now_.variance(j, 0);
    if (reading.side == Side::value) {
#pragma omp simd
      for (int64_t i = 0; i < d; ++i) {
        out[i] += x[j] * s[i];
        out_variance[i] += by_value2[j] * square(s[i]) + by_variance[j] * w[i];
      }
      continue;
    }
    double total = 0;
    double fresh = 0;
    double carried = 0;
#pragma omp simd reduction(+ : total, fresh, carried)
    for (int64_t i = 0; i < d; ++i) {
      total += x[i] * s[i];
      fresh += by_value2[i] * square(s[i]);
      carried += by_variance[i] * w[i];
    }
    out[j] = total;
    out_variance[j] = fresh + carried;
    fresh_[j] = fresh;
  }
}

}  // namespace attncheck::linear

// Adds the errors that a whole result shares and those of underflow, and checks for overflow.
#include "reference/linear/scan/result_errors.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "reference/linear/bounds/state.hpp"

namespace attncheck::linear {
namespace {

// How much larger a product with q is in a kernel that applies the scale last.
double unscaled(const Scan& s) { return s.scale == 0 ? 1 : std::max(1.0, 1 / std::abs(s.scale)); }

}  // namespace

const ResultErrors::Summary& ResultErrors::summary(const Estimate& x) {
  const auto [entry, is_new] = summaries_.try_emplace(&x);
  Summary& summary = entry->second;
  if (!is_new) return summary;
  s_.k->tape->check_range(x, p_.format);
  summary.norms2 = squared_norms(x.value);
  summary.largest_norm = x.value.rows() > 0 ? std::sqrt(summary.norms2.maxCoeff()) : 0;
  summary.largest_mean_square = square(summary.largest_norm) / double(x.value.cols());
  const double squares = summary.norms2.sum();
  summary.shared =
      x.correlated_tokens > 1 && squares > 0 ? std::min(x.variance.sum() / squares, 1.0) : 0;
  return summary;
}

const Vector& ResultErrors::overlap_of(const Matrix& x, const Matrix& y) {
  const auto [entry, is_new] = overlaps_.try_emplace({&x, &y});
  if (is_new) entry->second = overlap(x, y);
  return entry->second;
}

Readout ResultErrors::start_readout(const State& state, const Estimate& x, Side side,
                                    const Matrix* like) {
  const Matrix& now = state.now.value;
  Readout r{.x = &x,
            .side = side,
            .overlap = Vector::Ones(x.value.rows()),
            .out = unset(x.value.rows(), side == Side::key ? now.rows() : now.cols())};
  for (const OuterProduct& term : state.writes) {
    const Matrix& written = term.on(side).value;
    if (written.size() == 0) continue;  // the sweep is yet to find it
    const Matrix& reader = like != nullptr ? *like : x.value;
    r.overlap = r.overlap.max(overlap_of(reader, written));
    if (p_.format.digits < kFp32.digits)
      r.overlap = r.overlap.max(chunk_overlap(reader, written, s_.chunk));
  }
  return r;
}

Estimate ResultErrors::finish(const State& state, Readout r, bool before_scale) {
  Tape& tape = *s_.k->tape;
  Estimate& out = r.out;
  const double n = r.x->value.cols();
  const double chunk = std::min<double>(s_.chunk, out.value.rows());
  const Summary& x = summary(*r.x);
  // The state and x can underflow too.
  Vector underflow = x.norms2 + n * square(state.largest);
  double shared = p_.operand + x.shared;
  for (const OuterProduct& term : state.writes) {
    const Estimate& own = term.on(r.side);
    const Estimate& other = term.on(opposite(r.side));
    // The scale may be in the scores when they are rounded.
    const double score = before_scale || &other == s_.q.node ? square(unscaled(s_)) : 1;
    underflow += chunk_underflows(x.norms2, r.overlap, score, summary(own).largest_mean_square,
                                  summary(other).largest_mean_square, chunk);
    shared += summary(own).shared + summary(other).shared;
    out.correlated_channels =
        std::max(out.correlated_channels, mean_of(overlap_of(other.value, other.value)));
    const double scores = x.largest_norm * summary(own).largest_norm;
    const bool has_q = r.x == s_.q.node || &own == s_.q.node;
    tape.overflows |= scores * (has_q ? unscaled(s_) : 1) > p_.format.max;
  }
  tape.overflows |= x.largest_norm * std::sqrt(n) * state.largest * unscaled(s_) > kFp32.max;

  for_blocks(out.value.rows(), out.value.cols(), [&](Range block) {
    flat(out.variance, block) += shared * flat(out.value, block).square();
  });
  tape.check_range(out, p_.format);
  for_rows(out.value.rows(), out.value.cols(),
           [&](int64_t t) { out.variance.row(t) += p_.underflow * underflow[t]; });
  out.correlated_tokens = double(s_.chunk);
  return std::move(out);
}

Estimate ResultErrors::last_state(State& state) {
  Estimate last = std::move(state.now);
  double underflow = 1;
  double shared = p_.operand;
  double size = state.largest;
  for (const OuterProduct& term : state.writes) {
    for (const Estimate* x : {term.k, term.v}) {
      underflow += double(s_.chunk) * summary(*x).largest_mean_square;
      shared += summary(*x).shared;
      if (x == s_.q.node) size *= unscaled(s_);
    }
  }
  // eᵍ itself may be flushed to 0.
  last.variance += shared * last.value.square() +
                   (p_.underflow * underflow + kFlushVariance * square(state.largest));
  s_.k->tape->overflows |= size * (1 + kReach * std::sqrt(p_.operand)) > p_.format.max;
  return last;
}

}  // namespace attncheck::linear

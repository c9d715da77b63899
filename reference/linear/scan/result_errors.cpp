// The errors of a sweep's results beyond those of its inner loops, and where they can overflow.
#include "reference/linear/scan/result_errors.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

namespace attncheck::linear {
namespace {

// How much larger a product with q is in a kernel that applies the scale last.
double unscaled(const Scan& s) { return s.scale == 0 ? 1 : std::max(1.0, 1 / std::abs(s.scale)); }

}  // namespace

const Sweeps::Summary& Sweeps::summary(const Estimate& x) {
  const auto [entry, is_new] = summaries_.try_emplace(&x);
  Summary& summary = entry->second;
  if (!is_new) return summary;
  s_.k->tape->check_range(x, p_.format);
  summary.energies = row_energies(x.value);
  summary.largest_norm = largest_norm(summary.energies);
  summary.largest_mean_square = square(summary.largest_norm) / double(x.value.cols());
  const double energy = summary.energies.sum();
  summary.shared = x.run > 1 && energy > 0 ? std::min(x.variance.sum() / energy, 1.0) : 0;
  return summary;
}

const Vector& Sweeps::overlap_of(const Matrix& x, const Matrix& y) {
  const auto [entry, is_new] = overlaps_.try_emplace({&x, &y});
  if (is_new) entry->second = overlap(x, y);
  return entry->second;
}

Reading Sweeps::reading(const State& state, const Estimate& x, Side side, const Matrix* like) {
  const Matrix& now = state.now.value;
  Reading r{.x = &x,
            .side = side,
            .overlap = Vector::Ones(x.value.rows()),
            .out = unset(x.value.rows(), side == Side::key ? now.rows() : now.cols())};
  for (const Pair& pair : state.pairs) {
    const Matrix& written = pair.on(side).value;
    if (written.size() == 0) continue;  // the sweep is yet to find it
    const Matrix& reader = like != nullptr ? *like : x.value;
    r.overlap = r.overlap.max(overlap_of(reader, written));
    if (p_.format.digits < kFp32.digits)
      r.overlap = r.overlap.max(chunk_overlap(reader, written, s_.chunk));
  }
  return r;
}

// A score, either written operand, the state and x can each underflow, however little of them the
// decay leaves.
Estimate Sweeps::finish(const State& state, Reading r, bool before_scale) {
  Tape& tape = *s_.k->tape;
  Estimate& out = r.out;
  const double n = r.x->value.cols();
  const double chunk = std::min<double>(s_.chunk, out.value.rows());
  const Summary& x = summary(*r.x);
  Vector underflow = x.energies + n * square(state.largest);
  double shared = p_.operand + x.shared;
  for (const Pair& pair : state.pairs) {
    const Estimate& own = pair.on(r.side);
    const Estimate& other = pair.on(opposite(r.side));
    // The scale may be in the scores when they are rounded.
    const double score = before_scale || &other == s_.q.node ? square(unscaled(s_)) : 1;
    underflow += chunk * ((score + x.energies) * summary(other).largest_mean_square +
                          x.energies * r.overlap * summary(own).largest_mean_square);
    shared += summary(own).shared + summary(other).shared;
    out.aligned = std::max(out.aligned, mean_of(overlap_of(other.value, other.value)));
    const double scores = x.largest_norm * summary(own).largest_norm;
    const bool has_q = r.x == s_.q.node || &own == s_.q.node;
    tape.overflows |= scores * (has_q ? unscaled(s_) : 1) > p_.format.max;
  }
  tape.overflows |= x.largest_norm * std::sqrt(n) * state.largest * unscaled(s_) > kFp32.max;

  std::atomic<bool> overflows = false;
  for_blocks(out.value.rows(), out.value.cols(), [&](Range block) {
    flat(out.variance, block) += shared * flat(out.value, block).square();
    if (can_exceed(out, block, p_.format.max)) overflows = true;
    for (int64_t t = block.begin; t < block.end; ++t) {
      out.variance.row(t) += p_.underflow * underflow[t];
    }
  });
  tape.overflows |= overflows;
  out.run = double(s_.chunk);
  return std::move(out);
}

Estimate Sweeps::last_state(State& state) {
  Estimate last = std::move(state.now);
  double underflow = 1;
  double shared = p_.operand;
  double size = state.largest;
  for (const Pair& pair : state.pairs) {
    for (const Estimate* x : {pair.k, pair.v}) {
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

// Forms long sums, and the products that their errors need.
#include "reference/softmax/tiling/sums.hpp"

#include "reference/softmax/bounds/eight_bits.hpp"
#include "reference/softmax/bounds/long_sums.hpp"

namespace attncheck::softmax {
namespace {

constexpr double kBlockSumTerms = 16;  // between two roundings of `block_sums`

bool exceeds(const Grid& x, double limit) {
  return largest_in(x, [&](int64_t i, int64_t c) { return x[i][c]; }) > limit;
}

}  // namespace

Summation::Summation(Grid& x, const InputMatrix& b, const Columns& columns,
                     const Numerics& numerics)
    : x_(x),
      b_(b),
      columns_(columns),
      numerics_(numerics),
      copies_(b.copies_in(columns)),
      errors_(2, columns.size()),
      variance_(x.rows(), b, columns, Form::squared_size),
      systematic_(x.rows(), b, columns, Form::size),
      terms_(x.rows()),
      shared_(x.rows()),
      coherence_(x.rows()) {}

void Summation::finish_line(int64_t i, Line line, Tally tally, double shared) {
  const double terms = terms_[i] = sum_of(tally.terms);
  const double variance = sum_of(tally.variance);
  const double size = sum_of(tally.size);
  const double systematic = sum_of(tally.systematic);
  const double step = numerics_.step;
  shared_[i] = shared;
  coherence_[i] =
      variance > 0 ? (sum_of(tally.crowded) + max_of(tally.largest_other)) / variance : 1;
  heaviest_ = std::max(heaviest_, size + systematic);
  variance_.set_line(i, line.variance, variance);
  for (int64_t j = 0, packs = x_.packs(); j < packs; ++j) {
    line.systematic[j] = systematic_of_term(line.value[j], line.systematic[j], terms, step);
  }
  systematic_.set_line(i, line.systematic, systematic_of_term(size, systematic, terms, step));
}

bool Summation::overflows(double scale) const {
  return scale != 0 && heaviest_ * b_.largest > kFp32.max * std::min(std::abs(scale), 1.0);
}

// Once every `interval` terms.
void Summation::round_running_sums(Sums& sums, const Grid& span, double interval,
                                   const Format& format) const {
  const Grid energy = times(grid_like(x_, [&](int64_t i, int64_t j) { return square(x_[i][j]); }),
                            b_.value, columns_, b_.channels(), b_.form(Form::squared_size));
  sums.update([&](int64_t i, int64_t c, Packed sum) {
    return rounded_running_sum(sum, span[i][c], energy[i][c], std::ceil(terms_[i] / interval),
                               format);
  });
  const auto size = [&](int64_t i, int64_t c) { return span[i][c] + kReach * sqrt(energy[i][c]); };
  sums.overflows |= largest_in(span, size) > format.max;
}

Sums Summation::sum(Partials where) const {
  Trace trace(x_, b_.value, columns_, numerics_.bounds);
  Sums sums;
  sums.value = std::move(trace.total);
  if (!numerics_.bounds) return sums;
  sums.variance = variance_.result();
  sums.systematic = systematic_.result();
  sums.coherence = coherence_;
  sums.overflows = b_.overflows;
  Grid& span = trace.highest;
  sums.update([&](int64_t i, int64_t c, Packed sum) {
    span[i][c] -= trace.lowest[i][c];
    return long_sum(sum, span[i][c], terms_[i], shared_[i] + b_.cast_variance, numerics_);
  });

  const Format work = numerics_.work;
  const double heads = where == Partials::each_range ? double(columns_.ranges.size()) : 0;
  if (numerics_.partials && (where == Partials::anywhere || heads > 1)) {
    const Grid& energy = heads > 1 ? trace.range_energy : trace.chunk_energy;
    sums.update(
        [&](int64_t i, int64_t c, Packed sum) { return partials(sum, energy[i][c], heads, work); });
    sums.overflows |= heads > 1 && exceeds(energy, square(work.max));
  }
  if (numerics_.half_sums || numerics_.block_sums) {
    round_running_sums(sums, span, numerics_.half_sums ? 1 : kBlockSumTerms, work);
  }
  if (numerics_.fp8_tile_sums) {  // there is no backward pass, so x is P
    const Grid size = times(x_, b_.value, columns_, b_.channels(), b_.form(Form::size));
    sums.update([&](int64_t i, int64_t c, Packed sum) {
      return short_value_sum(sum, size[i][c], span[i][c], terms_[i], numerics_.fp8_long_sums);
    });
  }
  if (numerics_.fp16_value_sums && where == Partials::anywhere) {
    round_running_sums(sums, span, 1, kFp16);
    // The sum is kept before it is normalised, with weights of up to 1.
    if (double(columns_.size()) * b_.largest > kFp16.max) {
      const Grid seen =
          grid_like(x_, [&](int64_t i, int64_t j) { return x_[i][j] != 0 ? splat<Pack>(1) : 0; });
      sums.overflows |=
          exceeds(times(seen, b_.value, columns_, b_.channels(), b_.form(Form::size)), kFp16.max);
    }
  }
  return sums;
}

}  // namespace attncheck::softmax

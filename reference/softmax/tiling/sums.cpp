// Forms long sums, and the products that their errors need.
#include "reference/softmax/tiling/sums.hpp"

namespace attncheck::softmax {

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

void Summation::finish_line(int64_t i, Line line, Tally<Pack> lanes, double shared) {
  const Tally<double> tally{sum_of(lanes.size),    sum_of(lanes.systematic),
                            sum_of(lanes.terms),   sum_of(lanes.variance),
                            sum_of(lanes.crowded), max_of(lanes.largest_other)};
  const double terms = terms_[i] = tally.terms;
  const double step = numerics_.step;
  shared_[i] = shared;
  coherence_[i] = tally.coherence();
  heaviest_ = std::max(heaviest_, tally.size + tally.systematic);
  variance_.set_line(i, line.variance, tally.variance);
  for (int64_t j = 0, packs = x_.packs(); j < packs; ++j) {
    line.systematic[j] = systematic_of_term(line.value[j], line.systematic[j], terms, step);
  }
  systematic_.set_line(i, line.systematic,
                       systematic_of_term(tally.size, tally.systematic, terms, step));
}

Sums Summation::sum(Partials where) const {
  Trace trace(x_, b_.value, columns_, numerics_.bounds);
  Sums sums;
  sums.value = std::move(trace.total);
  if (!numerics_.bounds) return sums;
  sums.variance = variance_.result();
  sums.systematic = systematic_.result();
  sums.coherence = coherence_;

  const SumRoundings roundings(numerics_, where, b_, double(columns_.size()),
                               double(columns_.ranges.size()));
  const auto product = [&](bool needed, Form::Kind kind, auto change) {
    if (!needed) return Grid();
    return times(grid_like(x_, [&](int64_t i, int64_t j) { return change(x_[i][j]); }), b_.value,
                 columns_, b_.channels(), b_.form(kind));
  };
  const Grid energy = product(roundings.needs_term_energy(), Form::squared_size, square<Pack>);
  const Grid size = product(roundings.needs_size(), Form::size, std::identity());
  const Grid seen = product(roundings.needs_seen_size(), Form::size,
                            [](Pack x) { return x != 0 ? splat<Pack>(1) : 0; });
  const Grid& parts = trace.range_energy ? trace.range_energy : trace.chunk_energy;
  Pack excess{};
  sums.update([&](int64_t i, int64_t c, Packed sum) {
    const auto at = [&](const Grid& x) { return x ? x[i][c] : Pack{}; };
    const SumFacts<Pack> facts{trace.highest[i][c] - trace.lowest[i][c], parts[i][c], at(energy),
                               at(size), at(seen)};
    excess = max(excess, roundings.excess(facts));
    return roundings(sum, facts, terms_[i], shared_[i]);
  });
  sums.overflows = b_.overflows || max_of(excess) > 0;
  return sums;
}

}  // namespace attncheck::softmax

// Long sums Σ x b along a line. One kernel sets the terms, `partial_sums` multiplies them, and the
// next kernel adds the parts up. See Summation.
#pragma once

#include "reference/softmax/gpu/line.hpp"

namespace attncheck::softmax::gpu {

struct Term {
  Scalar x;
  double ties;  // how many elements of its line may share its error
};

// Sets x[j] from term(j), which is asked for once and may read x[j].
template <class MakeTerm>
__device__ Tally<double> set_terms(const Line& line, const Planes& x, const Factor& b,
                                   MakeTerm term) {
  Tally<double> own;
  each(line.length, [&](int j) {
    const Term t = term(j);
    const double copies = b.copies_of(line.tile.row_of(j));
    const double variance = tied_variance(t.x, t.ties, b.cast_variance, copies);
    x.set(j, {t.x.value, variance, t.x.systematic});
    own.add(t.x, variance, max(t.ties, copies));
  });
  Tally<double> tally = block_sum(own);
  tally.largest_other = block_max(own.largest_other);
  each(line.length, [&](int j) {
    x.systematic[j] =
        systematic_of_term(x.value[j], x.systematic[j], tally.terms, line.rules.numerics.step);
  });
  return tally;
}

// One channel of a plane that has a row for each stretch, summed along the line. 0 for no plane.
__device__ inline double sum_of_stretches(const Line& line, const double* plane, int channel) {
  const int64_t first = line.tile.first_part(line.index, kStretch);
  double sum = 0;
  for (int64_t part = 0; plane != nullptr && part < line.tile.parts(kStretch); ++part) {
    sum += plane[(first + part) * line.batch.width + channel];
  }
  return sum;
}

// Follows one channel's running sum from chunk to chunk, and returns its end. See Trace.
__device__ inline double follow_chunks(const Line& line, int channel, SumFacts<double>& facts) {
  const Tile& tile = line.tile;
  const double* chunk =
      line.batch.parts.value + tile.first_part(line.index, kChunk) * line.batch.width + channel;
  double sum = 0, highest = 0, lowest = 0;
  for (int64_t range = 0; range < tile.ranges; ++range) {
    const double before = sum;
    for (int64_t first = 0; first < tile.length; first += kChunk, chunk += line.batch.width) {
      sum += *chunk;
      highest = max(highest, sum);
      lowest = min(lowest, sum);
      if (tile.ranges == 1) facts.part_energy += square(*chunk);
    }
    if (tile.ranges > 1) facts.part_energy += square(sum - before);
  }
  facts.span = highest - lowest;
  return sum;
}

// Writes finish(channel, its sum) to each channel of the line's row. Returns that row's facts.
template <class Finish>
__device__ RowFacts add_parts(const Line& line, const Notes::Sum& notes, const Factor& b,
                              Partials where, const Output& output, Finish finish) {
  const PartPlanes& parts = line.batch.parts;
  const SumRoundings roundings(line.rules.numerics, where, b, double(line.length),
                               double(line.tile.ranges));
  const double excess = max_over(b.width, 0, [&](int c) {
    SumFacts<double> facts{.term_energy = sum_of_stretches(line, parts.term_energy, c),
                           .size = sum_of_stretches(line, parts.size, c),
                           .seen_size = sum_of_stretches(line, parts.seen_size, c)};
    const Scalar sum{follow_chunks(line, c, facts), sum_of_stretches(line, parts.variance, c),
                     sum_of_stretches(line, parts.systematic, c)};
    output.row(line.row).set(c, finish(c, roundings(sum, facts, notes.tally.terms, notes.shared)));
    return roundings.excess(facts);
  });
  return {notes.tally.coherence(), notes.overflows || b.overflows || excess > 0};
}

}  // namespace attncheck::softmax::gpu

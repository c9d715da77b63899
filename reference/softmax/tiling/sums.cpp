// The error of long sums.
#include "reference/softmax/tiling/sums.hpp"

namespace attncheck::softmax {
namespace {

bool exceeds(const Grid& x, double limit) {
  Pack most{};
  each_pack(x, [&](int64_t i, int64_t c) { most = max(most, x[i][c]); });
  return max_of(most) > limit;
}

}  // namespace

Summation::Summation(Grid& x, const InputMatrix& b, const Columns& columns,
                     const Numerics& numerics)
    : x_(x),
      b_(b),
      columns_(columns),
      numerics_(numerics),
      copies_(gather(b.copies, columns)),
      weights_(2, columns.size()) {
  lines_.reserve(x.rows());
  if (!numerics.bounds) return;
  variance_.emplace(x.rows(), b, columns, Form::squared_size);
  bias_.emplace(x.rows(), b, columns, Form::size);
}

void Summation::finish_line(const Line& line, Tally tally, double shared) {
  const double terms = sum_of(tally.terms);
  const double variance = sum_of(tally.variance);
  const double repeatable = sum_of(tally.crowded) + max_of(tally.largest_other);
  lines_.push_back(
      {.terms = terms, .coherence = variance > 0 ? repeatable / variance : 1, .shared = shared});
  const double size = sum_of(tally.size);
  const double bias = sum_of(tally.bias);
  heaviest_ = std::max(heaviest_, size + bias);
  if (!variance_ || !bias_) return;
  variance_->add_line(variance, [line](int64_t j) { return line.variance[j]; });
  // Each addition errs by at most step · |running sum|, and a running sum is at most the span plus
  // the absolute terms of its own chunk. One more rounding forms the product.
  const double in_chunk = (std::min<double>(terms, kChunk) + 1) * numerics_.step;
  bias_->add_line(bias + in_chunk * size, [line, in_chunk](int64_t j) {
    return line.bias[j] + in_chunk * abs(line.value[j]);
  });
}

bool Summation::overflows(double scale) const {
  return scale != 0 && heaviest_ * b_.largest > kFp32.max * std::min(std::abs(scale), 1.0);
}

// A running sum that is kept in the working format, and rounded once every `interval` terms.
void Summation::add_half_sums(Sums& sums, const Grid& span, double interval,
                              const Format& work) const {
  const Grid energy = times(grid_like(x_, [&](int64_t i, int64_t j) { return square(x_[i][j]); }),
                            b_.value, columns_, b_.channels(), b_.form(Form::squared_size));
  Pack largest{};
  for (int64_t i = 0; i < span.rows(); ++i) {
    const double roundings = std::ceil(lines_[i].terms / interval);
    // Equal terms round alike, by up to u/2 each: past 64 roundings, z σ would not cover that.
    const double weight = variance_of(work) * roundings * std::max(roundings / 64, 1.0);
    // Below the smallest normal number the step is constant, and equal terms all err by the most.
    const double underflow = roundings * work.u() * work.min_normal;
    for (int64_t c = 0; c < span.packs(); ++c) {
      sums.variance[i][c] += weight * (square(span[i][c]) + energy[i][c]);
      sums.bias[i][c] += underflow;
      largest = max(largest, span[i][c] + kReach * sqrt(energy[i][c]));
    }
  }
  sums.overflows |= max_of(largest) > work.max;
}

// `energy` is Σ (partial sum)². Equal parts round alike, so their errors may add up like the total.
void Summation::add_partials(Sums& sums, const Grid& energy, Partials partials) const {
  const Format& work = numerics_.work;
  const double rounding = variance_of(work);
  const double least = square(work.min_normal);
  const double ranges = partials == Partials::each_range ? double(columns_.ranges.size()) : 0;
  each_pack(energy, [&](int64_t i, int64_t c) {
    const Pack rounded = max(energy[i][c], square(sums.value[i][c]));
    sums.variance[i][c] += rounding * (ranges > 0 ? rounded + ranges * least : max(rounded, least));
  });
  sums.overflows |= ranges > 0 && exceeds(energy, square(work.max));
}

Sums Summation::sum(Partials partials, RoughProduct* also) {
  const int64_t count = x_.rows();
  const int64_t width = b_.value.columns();
  const bool by_range =
      numerics_.partials && partials == Partials::each_range && columns_.ranges.size() > 1;
  Trace trace(count, width, numerics_.bounds);
  Grid before = by_range ? Grid::zeros(count, width) : Grid();  // the range that is being summed
  Grid range_energy = by_range ? Grid::zeros(count, width) : Grid();
  for (const Block& block : blocks_of(columns_)) {
    trace.add(x_, b_.value, block);
    if (variance_) variance_->add(block);
    if (bias_) bias_->add(block);
    if (also != nullptr) also->add(block);
    if (!block.ends_range) continue;
    each_pack(before, [&](int64_t i, int64_t c) {
      range_energy[i][c] += square(trace.total[i][c] - before[i][c]);
      before[i][c] = trace.total[i][c];
    });
  }

  Sums sums;
  sums.value = std::move(trace.total);
  if (!variance_ || !bias_) return sums;
  sums.variance = variance_->result();
  sums.bias = bias_->result();
  sums.overflows = b_.overflows;
  sums.coherence.reserve(count);
  // The highest minus the lowest running sum bounds the sum of any run of whole chunks.
  Grid& span = trace.highest;
  // tf32 may truncate the two operands of the scores and the two of this product, by u on average.
  const double shrinkage = numerics_.tf32_operands ? 4 * kTf32.u() : 0;
  const double step = numerics_.step;
  for (int64_t i = 0; i < count; ++i) {
    const auto [terms, coherence, shared] = lines_[i];
    const double common = shared + b_.cast_variance;
    const Line sum = sums[i];
    sums.coherence.push_back(coherence);
    for (int64_t c = 0; c < packs_for(width); ++c) {
      span[i][c] -= trace.lowest[i][c];
      sum.variance[c] += common * square(sum.value[c]);
      sum.bias[c] += shrinkage * abs(sum.value[c]) + terms * (step * span[i][c] + kFlush);
    }
  }

  if (numerics_.partials && partials == Partials::anywhere) {
    add_partials(sums, trace.chunk_energy, partials);
  }
  if (by_range) add_partials(sums, range_energy, partials);
  if (numerics_.half_sums || numerics_.block_sums) {
    add_half_sums(sums, span, numerics_.half_sums ? 1 : 16, numerics_.work);
  }
  if (numerics_.fp16_value_sums && partials == Partials::anywhere) {
    add_half_sums(sums, span, 1, kFp16);
    // The sum is kept before it is normalised, with weights of up to 1.
    if (double(columns_.size()) * b_.largest > kFp16.max) {
      const Grid seen =
          grid_like(x_, [&](int64_t i, int64_t j) { return x_[i][j] != 0 ? splat(1) : 0; });
      sums.overflows |=
          exceeds(times(seen, b_.value, columns_, b_.channels(), b_.form(Form::size)), kFp16.max);
    }
  }
  return sums;
}

}  // namespace attncheck::softmax

// The error of dot products, of roundings and of long sums.
#include "reference/uncertain.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <string_view>
#include <unordered_map>

#include "fixtures/quantised.hpp"

namespace attncheck {
namespace {

// A running sum is followed exactly at every kChunk-th term, and bounded in between.
constexpr int64_t kChunk = 64;
// A line has at most this many groups with over 1/kHeavy of its weight, and for so few the
// worst-case sum is smaller than z σ, since z² / 3 > kHeavy.
constexpr double kHeavy = 12;
// Up to this many elements share a bin by chance.
constexpr double kChanceTies = 3;
constexpr double kFlush = kFp32.min_normal;  // a product below it may become 0

int64_t total_size(const std::vector<Range>& ranges) {
  return std::accumulate(ranges.begin(), ranges.end(), int64_t{0},
                         [](int64_t sum, const Range& range) { return sum + range.size(); });
}

auto rows(const Matrix& m, Range range) { return m.middleRows(range.begin, range.size()).matrix(); }

Vector gather(const Vector& all, const std::vector<Range>& ranges) {
  Vector parts(total_size(ranges));
  int64_t column = 0;
  for (const Range& range : ranges) {
    parts.segment(column, range.size()) = all.segment(range.begin, range.size());
    column += range.size();
  }
  return parts;
}

Vector count_copies(const Matrix& m) {
  const auto bytes = [&](int64_t i) {
    return std::string_view(reinterpret_cast<const char*>(m.row(i).data()),
                            m.cols() * sizeof(double));
  };
  std::unordered_map<std::string_view, double> counts;
  for (int64_t i = 0; i < m.rows(); ++i) ++counts[bytes(i)];
  return Vector::NullaryExpr(m.rows(), [&](Eigen::Index i) { return counts.at(bytes(i)); });
}

Matrix times_transposed(const Matrix& a, Range lines, const Matrix& b,
                        const std::vector<Range>& ranges) {
  Matrix product(lines.size(), total_size(ranges));
  int64_t column = 0;
  for (const Range& range : ranges) {
    product.middleCols(column, range.size()).matrix().noalias() =
        rows(a, lines) * rows(b, range).transpose();
    column += range.size();
  }
  return product;
}

Matrix times(const Matrix& x, const Matrix& b, const std::vector<Range>& ranges) {
  Matrix product = Matrix::Zero(x.rows(), b.cols());
  int64_t column = 0;
  for (const Range& range : ranges) {
    product.matrix().noalias() += x.middleCols(column, range.size()).matrix() * rows(b, range);
    column += range.size();
  }
  return product;
}

// A product, and what became of its running sums on the way.
struct Trace {
  Matrix total;
  Matrix span;  // highest minus lowest running sum: bounds the sum of any run of whole chunks
  Matrix chunk_energy;  // Σ (a chunk's sum)²
  Matrix range_energy;  // Σ (a range's sum)²
};

Trace trace_product(const Matrix& x, const Matrix& b, const std::vector<Range>& ranges) {
  const Matrix zero = Matrix::Zero(x.rows(), b.cols());
  Trace trace{.total = zero, .chunk_energy = zero, .range_energy = zero};
  Matrix highest = zero;
  Matrix lowest = zero;
  Matrix chunk = zero;
  int64_t column = 0;
  for (const Range& range : ranges) {
    const Matrix before = trace.total;
    for (int64_t begin = range.begin; begin < range.end; begin += kChunk) {
      const Range part{.begin = begin, .end = std::min(begin + kChunk, range.end)};
      chunk.matrix().noalias() = x.middleCols(column, part.size()).matrix() * rows(b, part);
      column += part.size();
      trace.total += chunk;
      trace.chunk_energy += chunk.square();
      highest = highest.max(trace.total);
      lowest = lowest.min(trace.total);
    }
    trace.range_energy += (trace.total - before).square();
  }
  trace.span = highest - lowest;
  return trace;
}

// The share of each line's variance that lies in crowded bins or in its largest other element.
Vector coherence_of(const Matrix& variance, const Matrix& ties) {
  Vector coherence(variance.rows());
  for (int64_t i = 0; i < variance.rows(); ++i) {
    double crowded = 0;
    double largest = 0;
    for (int64_t j = 0; j < variance.cols(); ++j) {
      const bool tied = ties(i, j) > kChanceTies;
      crowded += tied ? variance(i, j) : 0;
      largest = std::max(largest, tied ? 0 : variance(i, j));
    }
    const double total = variance.row(i).sum();
    coherence[i] = total > 0 ? (crowded + largest) / total : 1;
  }
  return coherence;
}

// A running sum that is kept in the working format, and rounded once every `interval` terms.
void add_half_sums(Sums& sums, const Trace& trace, const Matrix& energy, double interval,
                   const Format& work) {
  const Vector roundings = (sums.terms / interval).ceil();
  // Equal terms round alike, by up to u/2 each: past 64 roundings, z σ alone would not cover that.
  const Vector weight = variance_of(work) * roundings * (roundings / 64).max(1);
  sums.variance += (trace.span.square() + energy).colwise() * weight;
  // Below the smallest normal number the step is constant, and equal terms all err by the most.
  sums.bias.colwise() += roundings * work.u() * work.min_normal;
  sums.overflows |= ((trace.span + kReach * energy.sqrt()) > work.max).any();
}

// The sum is kept before it is normalised, with weights of up to 1.
void add_fp16_value_sums(Sums& sums, const Trace& trace, const Lines& p, const Factor& v,
                         const std::vector<Range>& ranges) {
  add_half_sums(sums, trace, times(p.value.square(), v.squared, ranges), 1, kFp16);
  if (double(p.value.cols()) * v.largest <= kFp16.max) return;
  sums.overflows |= (times((p.value != 0).cast<double>(), v.size, ranges) > kFp16.max).any();
}

// Q in blocks of 32 multiples of max |q| / 127. The data fixes the error, but for its sign at a
// tie.
struct QuantisedQuery {
  Matrix error;
  Matrix tie;         // half a step where the multiple may be either neighbour
  Matrix step_error;  // what storing the step in fp16 can add, all with one sign in a block
  Matrix sum_error;   // of each block's sum in fp16
  bool overflows = false;
};

QuantisedQuery quantise_query(const Matrix& q, double scale) {
  constexpr double kTie = 8 * 127 * kFp32.u();  // how far fp32 can misjudge a multiple
  const double folded = scale == 0 ? 1 : std::min(std::abs(scale), 1.0);
  const Matrix zero = Matrix::Zero(q.rows(), q.cols());
  QuantisedQuery result{zero, zero, zero, Matrix::Zero(q.rows(), q.cols() / kBlockValues)};
  for (int64_t i = 0; i < q.rows(); ++i) {
    for (int64_t c = 0; c < q.cols(); c += kBlockValues) {
      const auto block = [&](auto& m) { return m.row(i).segment(c, kBlockValues); };
      const double step = block(q).abs().maxCoeff() / 127;
      if (step == 0) continue;
      const auto off = ((block(q) / step).round() - block(q) / step).eval();
      const double relative = kFp16.u() * std::max(1.0, kFp16.min_normal / (folded * step));
      block(result.error) = (off.abs() > 0.5 - kTie).select(0, step * off);
      block(result.tie) = (off.abs() > 0.5 - kTie).cast<double>() * step * (0.5 + kTie + relative);
      block(result.step_error) = std::min(relative, 1.0) * (block(q) + step * off);
      result.sum_error(i, c / kBlockValues) = kFp16.u() * std::abs(block(q).sum());
      result.overflows |= step * std::max(std::abs(scale), 1.0) > kFp16.max;
    }
  }
  return result;
}

// The most that quantising Q moves q·k.
Matrix quantisation_shift(const QuantisedQuery& q, const Matrix& k) {
  Matrix shift = (q.error.matrix() * k.matrix().transpose()).array().abs();
  shift.matrix().noalias() += q.tie.matrix() * k.abs().matrix().transpose();
  for (int64_t c = 0; c < k.cols(); c += kBlockValues) {
    const auto block = [&](const Matrix& m) { return m.middleCols(c, kBlockValues).matrix(); };
    shift += (block(q.step_error) * block(k).transpose()).array().abs();
  }
  return shift;
}

// q4_0 stores k − m, where m is a block's value of the largest size. A kernel may multiply that by
// the quantised Q, and add m Σ q from the original one.
Matrix offset_shift(const QuantisedQuery& q, Matrix k) {
  Matrix offsets(k.rows(), k.cols() / kBlockValues);
  for (int64_t j = 0; j < k.rows(); ++j) {
    for (int64_t n = 0; n < offsets.cols(); ++n) {
      auto block = k.row(j).segment(n * kBlockValues, kBlockValues);
      offsets(j, n) = block.maxCoeff() > -block.minCoeff() ? block.maxCoeff() : block.minCoeff();
      block -= offsets(j, n);
    }
  }
  return quantisation_shift(q, k) +
         (q.sum_error.matrix() * offsets.abs().matrix().transpose()).array();
}

// A quantised K has no gradients, so the scores of the forward pass are the only dot products.
void add_q8_query(Lines& s, const Matrix& queries, const Matrix& keys,
                  const std::vector<Range>& ranges, double scale, DType key) {
  const QuantisedQuery q = quantise_query(queries, scale);
  int64_t column = 0;
  for (const Range& range : ranges) {
    const Matrix k = rows(keys, range);
    Matrix shift = quantisation_shift(q, k);
    if (key == DType::q4_0) shift = shift.max(offset_shift(q, k));
    s.bias.middleCols(column, range.size()) += std::abs(scale) * shift;
    column += range.size();
  }
  s.overflows |= q.overflows;
}

}  // namespace

Factor make_factor(Matrix value, const Format& own, const Numerics& numerics, bool rescaled,
                   double computed) {
  const Format& work = numerics.work;
  const bool cast = numerics.cast_operands && (own.digits > work.digits || own.max > work.max);
  const int roundings = int(cast) + int(rescaled && numerics.scaled_query);
  const Format& key = info(numerics.key).format;
  const bool to_key =
      rescaled && numerics.cast_query && (own.digits > key.digits || own.max > key.max);
  Factor factor{.value = std::move(value)};
  factor.size = factor.value.abs();
  const bool inexact = roundings > 0 || computed > 0 || to_key;
  if (inexact) factor.size = (factor.size > 0).select(factor.size.max(work.min_normal), 0);
  factor.squared = factor.size.square();
  factor.norm2 = factor.squared.rowwise().sum();
  factor.cast_variance = roundings * variance_of(work) + computed + (to_key ? variance_of(key) : 0);
  factor.rescaled = rescaled && numerics.scaled_query;
  factor.copies = inexact ? count_copies(factor.value) : Vector::Ones(factor.value.rows());
  factor.largest = factor.size.size() > 0 ? factor.size.maxCoeff() : 0;
  factor.overflows = (cast && factor.largest > work.max) || (to_key && factor.largest > key.max);
  return factor;
}

Lines Lines::zeros(int64_t count, int64_t length) {
  return {.value = Matrix::Zero(count, length),
          .variance = Matrix::Zero(count, length),
          .bias = Matrix::Zero(count, length),
          .ties = Matrix::Ones(count, length),
          .shared = Vector::Zero(count)};
}

Lines dot_products(const Factor& a, Range lines, const Factor& b, const std::vector<Range>& ranges,
                   double scale, const Numerics& numerics) {
  const double d = a.value.cols();
  const Vector b_norm2 = gather(b.norm2, ranges);
  const Vector a_norm2 = a.norm2.segment(lines.begin, lines.size());
  const double either_scale = std::max(std::abs(scale), 1.0);

  // Each of d additions errs by at most step · ‖a‖‖b‖. Those that truncate all err towards 0, on a
  // running sum that is half the result on average. Two more roundings apply the scale.
  Lines x{.value = scale * times_transposed(a.value, lines, b.value, ranges)};
  x.variance =
      (square(numerics.step * scale) * d / 3 * a_norm2).matrix() * b_norm2.matrix().transpose();
  x.bias = (d * numerics.step / 2 + 2 * kFp32.u()) * x.value.abs() + d * kFlush * either_scale;
  x.shared = Vector::Zero(lines.size());
  x.ties = gather(b.copies, ranges).transpose().replicate(lines.size(), 1);
  if (x.value.size() == 0) return x;
  const double running = either_scale * std::sqrt(a_norm2.maxCoeff() * b_norm2.maxCoeff());
  x.overflows = a.overflows || b.overflows || 2 * running > kFp32.max ||
                (numerics.half_sums && running > numerics.work.max);

  if (numerics.q8_query)
    add_q8_query(x, rows(a.value, lines), b.value, ranges, scale, numerics.key);

  const double rounding = variance_of(numerics.work);
  // The scale goes into only one of the two.
  const double casts = a.cast_variance + b.cast_variance - (a.rescaled ? rounding : 0);
  // Truncation shrinks each operand by a little under u on average, and errs like rounding around
  // that. The shrinkage is bounded, so z σ covers it with a σ of half its size.
  if (numerics.tf32_operands) x.variance += square(kTf32.u()) * x.value.square();
  if (casts > 0 || numerics.half_sums) {
    const Matrix energy = square(scale) * times_transposed(a.squared, lines, b.squared, ranges);
    // A cast operand is the same all along its line: one channel's share of its error may follow
    // the sign of what it is multiplied by, and the whole may be common to the line.
    x.variance += casts * energy;
    x.bias += (3 * casts / d * energy).sqrt();
    x.shared = casts * energy.rowwise().maxCoeff();
    if (numerics.half_sums) x.variance += rounding * d / 2 * (energy + x.value.square());
  }
  if (numerics.scores && scale != 0) {  // rounded before and after the scale
    x.variance +=
        2 * rounding * x.value.abs().max(either_scale * numerics.work.min_normal).square();
    const double largest = (x.value.abs() + x.bias + kReach * x.variance.sqrt()).maxCoeff();
    x.overflows |= largest * either_scale / std::abs(scale) > numerics.work.max;
  } else if (numerics.scores) {  // a product that overflowed, times 0, is NaN
    x.overflows |= std::sqrt(a_norm2.maxCoeff() * b_norm2.maxCoeff()) > numerics.work.max;
  }
  return x;
}

void round_lines(Lines& x, const Format& format) {
  const int64_t length = x.value.cols();
  // A bin is a quarter of an ulp wide: further apart, rounding errors no longer correlate.
  const int shift = 52 - (format.digits - 1) - 2;
  std::vector<uint32_t> counts(std::bit_ceil(static_cast<uint64_t>(16 * length)));
  std::vector<uint32_t> bins(length);
  const double u = format.u();
  const uint64_t mask = counts.size() - 1;
  Vector size(length);
  Vector group(length);
  Vector worst(length);
  Vector summed(length);
  for (int64_t i = 0; i < x.value.rows(); ++i) {
    size = x.value.row(i).abs() + x.bias.row(i) + kReach * x.variance.row(i).sqrt();
    const double* value = x.value.row(i).data();
    for (int64_t j = 0; j < length; ++j) {
      bins[j] = (std::bit_cast<uint64_t>(std::abs(value[j]) + format.min_normal) >> shift) & mask;
    }
    for (int64_t j = 0; j < length; ++j) counts[bins[j]] += size[j] > 0;
    for (int64_t j = 0; j < length; ++j) group[j] = counts[bins[j]];
    worst = (u * size.max(format.min_normal)).min(size);
    summed = (group * size > size.sum() / kHeavy).select(worst, 0);
    x.bias.row(i) += summed + size.min(kFlush);
    x.variance.row(i) += (worst - summed).square() / 3;
    x.ties.row(i) = x.ties.row(i).max(group.transpose());
    for (const uint32_t bin : bins) counts[bin] = 0;
    x.overflows |= length > 0 && size.maxCoeff() > format.max;
  }
}

Sums weighted_sums(const Lines& x, const Factor& b, const std::vector<Range>& ranges,
                   const Numerics& numerics, Partials partials) {
  const Trace trace = trace_product(x.value, b.value, ranges);
  Sums sums{.value = trace.total, .overflows = x.overflows || b.overflows};
  sums.terms = (x.value != 0 || x.bias != 0).rowwise().count().cast<double>();

  // (Σ of n errors that are alike)² ≤ n Σ error².
  const Matrix ties = x.ties.max(gather(b.copies, ranges).transpose().replicate(x.ties.rows(), 1));
  Matrix weights = x.variance * x.ties + b.cast_variance * x.value.square() * ties;
  sums.coherence = coherence_of(weights, ties);
  sums.variance = times(weights, b.squared, ranges) +
                  trace.total.square().colwise() * (x.shared + b.cast_variance);

  // Each addition errs by at most step · |running sum|, and a running sum is at most `span` plus
  // the absolute terms of its own chunk. One more rounding forms the product.
  const Vector in_chunk = (sums.terms.min(kChunk) + 1) * numerics.step;
  weights = x.bias + x.value.abs().colwise() * in_chunk;
  // tf32 may truncate the two operands of the scores and the two of this product, by u on average.
  const double shrinkage = numerics.tf32_operands ? 4 * kTf32.u() : 0;
  sums.bias = times(weights, b.size, ranges) + shrinkage * trace.total.abs() +
              (numerics.step * trace.span + kFlush).colwise() * sums.terms;

  const Format& work = numerics.work;
  if (numerics.partials && partials == Partials::anywhere) {
    sums.variance += variance_of(work) *
                     trace.chunk_energy.max(trace.total.square()).max(square(work.min_normal));
  }
  if (numerics.partials && partials == Partials::each_range && ranges.size() > 1) {
    // Equal ranges round alike, so their errors may add up like the total itself.
    sums.variance += variance_of(work) * (trace.range_energy.max(trace.total.square()) +
                                          double(ranges.size()) * square(work.min_normal));
    sums.overflows |= (trace.range_energy > square(work.max)).any();
  }
  if (numerics.half_sums || numerics.block_sums) {
    add_half_sums(sums, trace, times(x.value.square(), b.squared, ranges),
                  numerics.half_sums ? 1 : 16, work);
  }
  if (numerics.fp16_value_sums && partials == Partials::anywhere) {
    add_fp16_value_sums(sums, trace, x, b, ranges);
  }
  return sums;
}

}  // namespace attncheck

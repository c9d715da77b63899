// "Long sums" of docs/error-model.md, and the named roundings that add to them: Σ x b for O, dQ,
// dK and dV.
#pragma once

#include "reference/softmax/bounds/eight_bits.hpp"

namespace attncheck::softmax {

// A running sum is followed exactly at every kChunk-th term.
inline constexpr int64_t kChunk = 64;

inline constexpr double kBlockSumTerms = 16;  // between two roundings of `block_sums`

// The terms of one sum, added up.
template <class T>
struct Tally {
  T size{};
  T systematic{};
  T terms{};
  T variance{};
  T crowded{};        // the variance of those that tie with many others
  T largest_other{};  // the largest variance among the rest

  // `tied` is x's tied_variance, and `ties` the larger of the counts in it.
  ATTNCHECK_HOST_DEVICE void add(const Uncertain<T>& x, T tied, T ties) {
    constexpr double kChanceTies = 3;  // up to this many elements share a bin by chance
    size += abs(x.value);
    systematic += x.systematic;
    terms = abs(x.value) + x.systematic != 0 ? terms + 1 : terms;
    variance += tied;
    crowded = ties > kChanceTies ? crowded + tied : crowded;
    largest_other = ties > kChanceTies ? largest_other : max(largest_other, tied);
  }

  // See Expected.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE T coherence() const {
    return variance > 0 ? (crowded + largest_other) / variance : 1;
  }
};

// Whether a sum can overflow fp32, before a scale that its terms include is applied or after.
// `heaviest` is the most that Σ |x| can be.
ATTNCHECK_HOST_DEVICE inline bool sum_overflows(double heaviest, const InputFacts& b,
                                                double scale) {
  return scale != 0 && heaviest * b.largest > kFp32Max * min(abs(scale), 1);
}

// The β of x, and the error of its addition within a chunk, per unit of |b|. Each addition errs by
// at most step · |running sum|, and a running sum is at most the span plus the absolute terms of
// its own chunk. One more rounding forms the product.
template <class T>
ATTNCHECK_HOST_DEVICE T systematic_of_term(T value, T systematic, double terms, double step) {
  return systematic + (min(terms, double{kChunk}) + 1) * step * abs(value);
}

// `sum` has the errors of its terms. `span` is the highest minus the lowest running sum, which
// bounds the sum of any run of whole chunks. `common` is a relative variance that all terms share.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> long_sum(Uncertain<T> sum, T span, double terms, double common,
                                            const Numerics& numerics) {
  // tf32 may truncate the two operands of the scores and the two of this product, by u on average.
  const double shrinkage = numerics.tf32_operands ? 4 * kTf32Roundoff : 0;
  sum.systematic += terms * (numerics.step * span + kFlush);
  return with_relative(sum, sum.value, Scalar{.variance = common, .systematic = shrinkage});
}

// `energy` is Σ (partial sum)², over that many heads, or over splits of the keys if there are 0.
// Equal parts round alike, so their errors may add up like the total.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> partials(Uncertain<T> sum, T energy, double heads,
                                            const Format& work) {
  const T rounded = max(energy, square(sum.value));
  const double least = square(work.min_normal);
  sum.variance += variance_of(work) * (heads > 0 ? rounded + heads * least : max(rounded, least));
  return sum;
}

// `block_sums`, `half_sums` and `fp16_value_sums`: the running sum is rounded to `format` that many
// times. `energy` is Σ (x b)².
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> rounded_running_sum(Uncertain<T> sum, T span, T energy,
                                                       double roundings, const Format& format) {
  // Equal terms round alike, by up to u/2 each: past 64 roundings, z σ would not cover that.
  sum.variance +=
      variance_of(format) * roundings * max(roundings / 64, 1) * (square(span) + energy);
  // Below the smallest normal number the step is constant, and equal terms all err by the most.
  sum.systematic += roundings * format.u() * format.min_normal;
  return sum;
}

// Where a kernel may round partial sums before it adds them up.
enum class Partials { none, anywhere, each_range };

// What a driver must find out about one element of a sum Σ x b, beside the errors of its terms. The
// last three are read only where `SumRoundings` asks for them.
template <class T>
struct SumFacts {
  T span{};         // see long_sum
  T part_energy{};  // Σ (a chunk's sum)², or of a range's where there are several
  T term_energy{};  // Σ (x b)²
  T size{};         // Σ x |b|
  T seen_size{};    // Σ |b| where x is not 0
};

// All the roundings of a long sum that the profile names.
class SumRoundings {
 public:
  // The sum runs over `columns` rows of b, in that many ranges.
  ATTNCHECK_HOST_DEVICE SumRoundings(const Numerics& numerics, Partials where, const InputFacts& b,
                                     double columns, double ranges)
      : numerics_(numerics),
        heads_(where == Partials::each_range ? ranges : 0),
        cast_variance_(b.cast_variance),
        rounds_partials_(numerics.partials && (where == Partials::anywhere || heads_ > 1)),
        in_work_(numerics.half_sums || numerics.block_sums),
        in_fp16_(numerics.fp16_value_sums && where == Partials::anywhere),
        may_pass_fp16_(in_fp16_ && columns * b.largest > kFp16Max) {}

  [[nodiscard]] ATTNCHECK_HOST_DEVICE bool needs_term_energy() const {
    return in_work_ || in_fp16_;
  }
  // There is no backward pass then, so x is P.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE bool needs_size() const { return numerics_.fp8_tile_sums; }
  // An fp16 sum is kept before it is normalised, with weights of up to 1.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE bool needs_seen_size() const { return may_pass_fp16_; }

  // `shared` is a relative variance that is common to the sum's terms.
  template <class T>
  ATTNCHECK_HOST_DEVICE Uncertain<T> operator()(Uncertain<T> sum, const SumFacts<T>& facts,
                                                double terms, double shared) const {
    constexpr Format kHalf = kFp16;
    sum = long_sum(sum, facts.span, terms, shared + cast_variance_, numerics_);
    if (rounds_partials_) sum = partials(sum, facts.part_energy, heads_, numerics_.work);
    if (in_work_) {
      const double roundings = numerics_.half_sums ? terms : std::ceil(terms / kBlockSumTerms);
      sum = rounded_running_sum(sum, facts.span, facts.term_energy, roundings, numerics_.work);
    }
    if (needs_size())
      sum = short_value_sum(sum, facts.size, facts.span, terms, numerics_.fp8_long_sums);
    if (in_fp16_) sum = rounded_running_sum(sum, facts.span, facts.term_energy, terms, kHalf);
    return sum;
  }

  // Above 0 where a rounded sum can overflow.
  template <class T>
  [[nodiscard]] ATTNCHECK_HOST_DEVICE T excess(const SumFacts<T>& facts) const {
    const double most = numerics_.work.max;
    T excess{};
    if (rounds_partials_ && heads_ > 1) excess = max(excess, facts.part_energy - square(most));
    if (!needs_term_energy()) return excess;
    const T running = facts.span + kReach * sqrt(facts.term_energy);
    if (in_work_) excess = max(excess, running - most);
    return in_fp16_ ? max(excess, max(running, facts.seen_size) - kFp16Max) : excess;
  }

 private:
  static constexpr double kFp16Max = kFp16.max;

  Numerics numerics_;
  double heads_;
  double cast_variance_;
  bool rounds_partials_;
  bool in_work_;
  bool in_fp16_;
  bool may_pass_fp16_;
};

}  // namespace attncheck::softmax

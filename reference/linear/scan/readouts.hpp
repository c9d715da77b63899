// The steps that read the state S and its error's variance W.
#pragma once

#include "reference/linear/scan/steps.hpp"

namespace attncheck::linear {

// A reading's variance is Σ by_value2 S² + by_variance W.
template <class Number>
struct ReadFactors {
  Number x, by_value2, by_variance;
};

template <class Number>
ReadFactors<Number> read_factors(Number x, Number variance, Number size2, double operand,
                                 double alike) {
  return {x, operand * (x * x) + variance, alike * size2 + variance};
}

// Sᵀx
class KeyRead final : public Step {
 public:
  static constexpr bool kWrites = false;
  KeyRead(Walk& walk, Reading& reading) : Step(walk), reading_(reading) {}

  void open(int64_t t) override {
    const double alike = 1 + (reading_.overlap[t] - 1) * state_.pace.recent[t];
    for (int64_t i = 0; i < packs_; ++i) {
      const Pack x = row_pack(reading_.x->value, t, i);
      const Pack size2 = reading_.size2.size() > 0 ? row_pack(reading_.size2, t, i) : x * x;
      factors_[i] = read_factors(x, row_pack(reading_.x->variance, t, i), size2,
                                 state_.precision.operand, alike);
    }
  }

  template <size_t N>
  struct Sums {
    const ReadFactors<Pack>* f;
    double* value;
    double* variance;
    double* fresh;
    std::array<Pack, 3 * N> terms{};  // of the value, of `fresh` and of the rest of the variance

    void operator()(int64_t i, const Cells<N>& x) {
      unrolled<N>([&](size_t n) {
        terms[n] += f[i].x * x.s[n];
        terms[N + n] += f[i].by_value2 * (x.s[n] * x.s[n]);
        terms[2 * N + n] += f[i].by_variance * x.w[n];
      });
    }

    void finish() {
      unrolled<N>([&](size_t n) { terms[2 * N + n] += terms[N + n]; });
      const auto sums = totals<3 * N>(terms);
      unrolled<N>([&](size_t n) { value[n] = sums[n]; });
      unrolled<N>([&](size_t n) { fresh[n] = sums[N + n]; });
      unrolled<N>([&](size_t n) { variance[n] = sums[2 * N + n]; });
    }
  };

  template <size_t N>
  Sums<N> visitor(const Place& place, int64_t j) {
    return {factors_.get(), &reading_.out.value(place.t, j), &reading_.out.variance(place.t, j),
            &fresh_[j - place.panel.begin]};
  }

  // The part of the last panel's variances that the state's own error has no share in.
  [[nodiscard]] const double* fresh() const { return fresh_.data(); }

 private:
  Reading& reading_;
  ByKey<ReadFactors<Pack>> factors_{new ReadFactors<Pack>[packs_]};
  ByValue fresh_;
};

// Two sums over the value channels, which go on from those of the thread before.
class ValueSums : public Step {
 public:
  static constexpr bool kWrites = false;

  void open(int64_t t) final {
    for (int64_t i = 0; i < packs_; ++i) {
      sums_[i] = starts_ ? Sums{} : Sums{row_pack(first_, t, i), row_pack(second_, t, i)};
    }
  }

  void close(int64_t t) final {
    for (int64_t i = 0; i < packs_; ++i) {
      store(row_of(first_, t), i, first_.cols(), sums_[i].first);
      store(row_of(second_, t), i, first_.cols(), sums_[i].second);
    }
  }

 protected:
  ValueSums(Walk& walk, Matrix& first, Matrix& second)
      : Step(walk), starts_(walk.is_first()), first_(first), second_(second) {}
  ~ValueSums() = default;

  struct Sums {
    Pack first, second;
  };
  ByKey<Sums> sums_{new Sums[packs_]};

 private:
  bool starts_;
  Matrix& first_;
  Matrix& second_;
};

// S x
class ValueRead final : public ValueSums {
 public:
  ValueRead(Walk& walk, Reading& reading)
      : ValueSums(walk, reading.out.value, reading.out.variance), reading_(reading) {}

  void enter(const Place& place) {
    const auto own = [&](const Matrix& all) { return &all(place.t, place.panel.begin); };
    const double* x = own(reading_.x->value);
    const double* variance = own(reading_.x->variance);
    const bool sized = reading_.size2.size() > 0;
    const double* size2 = sized ? own(reading_.size2) : x;
    const double operand = state_.precision.operand;
    const double alike = reading_.overlap[place.t];
    const int64_t count = place.panel.size();
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) {
      const double size = size2[j] * (sized ? 1 : size2[j]);
      by_value2_[j] = read_factors(x[j], variance[j], size, operand, alike).by_value2;
      by_variance_[j] = read_factors(x[j], variance[j], size, operand, alike).by_variance;
    }
  }

  template <size_t N>
  auto visitor(const Place& place, int64_t j) const {
    const auto by_value = block_of<N>(row_of(reading_.x->value, place.t), j);
    const auto by_value2 = block_of<N>(by_value2_.data(), j - place.panel.begin);
    const auto by_variance = block_of<N>(by_variance_.data(), j - place.panel.begin);
    return visiting([=, sums = sums_.get()](int64_t i, const Cells<N>& x) {
      Pack value = sums[i].first;
      Pack variance = sums[i].second;
      unrolled<N>([&](size_t n) {
        value += by_value[n] * x.s[n];
        variance = variance + by_value2[n] * (x.s[n] * x.s[n]) + by_variance[n] * x.w[n];
      });
      sums[i].first = value;
      sums[i].second = variance;
    });
  }

 private:
  const Reading& reading_;
  ByValue by_value2_;
  ByValue by_variance_;
};

class FindEnergies final : public ValueSums {
 public:
  FindEnergies(Walk& walk, Energies& energies)
      : ValueSums(walk, energies.value2, energies.variance),
        share_(1 / double(state_.now.value.rows())) {}

  template <size_t N>
  auto visitor(const Place& /*place*/, int64_t /*j*/) const {
    return visiting([share = share_, sums = sums_.get()](int64_t i, const Cells<N>& x) {
      Pack value2 = x.s[0] * x.s[0];
      Pack variance = x.w[0];
      unrolled<N - 1>([&](size_t n) {
        value2 += x.s[n + 1] * x.s[n + 1];
        variance += x.w[n + 1];
      });
      sums[i].first += share * value2;
      sums[i].second += share * variance;
    });
  }

 private:
  double share_;
};

// The largest S².
class FindPeak final : public Step {
 public:
  static constexpr bool kWrites = false;
  explicit FindPeak(Walk& walk) : Step(walk), peaks_(walk.peaks) {}

  template <size_t N>
  struct Largest {
    Pack& all;
    Pack own = all;

    void operator()(int64_t /*i*/, const Cells<N>& x) {
      Pack most = x.s[0] * x.s[0];
      unrolled<N - 1>([&](size_t n) { most = larger(x.s[n + 1] * x.s[n + 1], most); });
      own = larger(most, own);
    }

    void finish() { all = own; }
  };

  template <size_t N>
  Largest<N> visitor(const Place& /*place*/, int64_t /*j*/) {
    return {peaks_};
  }

 private:
  Pack& peaks_;
};

}  // namespace attncheck::linear

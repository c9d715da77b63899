// The steps by which a token changes the state S and its error's variance W.
#pragma once

#include <memory>

#include "reference/linear/scan/tile.hpp"

namespace attncheck::linear {

// Something for each pack of key channels.
template <class Item>
using ByKey = std::unique_ptr<Item[]>;

// Something for each value channel of a panel.
using ByValue = std::array<double, kWidestPanel>;

template <size_t N>
std::array<double, N> block_of(const double* all, int64_t first) {
  std::array<double, N> block;
  unrolled<N>([&](size_t n) { block[n] = all[first + n]; });
  return block;
}

template <class Each>
struct Visitor : Each {
  void finish() const {}
};

template <class Each>
Visitor<Each> visiting(Each each) {
  return {each};
}

class Decay final : public Step {
 public:
  static constexpr bool kWrites = true;
  using Step::Step;

  void open(int64_t t) override {
    const Pace& pace = state_.pace;
    for (int64_t i = 0; i < packs_; ++i) {
      const Pack kept = channel_pack(pace.decays->kept, t, i);
      factors_[i] = {kept, kept * kept * pace.retained[t],
                     kept * kept * channel_pack(pace.noise, t, i)};
    }
  }

  template <size_t N>
  auto visitor(const Place& /*place*/, int64_t /*j*/) const {
    return visiting([f = factors_.get()](int64_t i, Cells<N>& x) {
      unrolled<N>([&](size_t n) {
        x.w[n] = f[i].retained * x.w[n] + f[i].noise * (x.s[n] * x.s[n]);
        x.s[n] *= f[i].kept;
      });
    });
  }

 private:
  struct Factors {
    Pack kept, retained, noise;
  };
  ByKey<Factors> factors_{new Factors[packs_]};
};

// S += k vᵀ
class Write final : public Step {
 public:
  static constexpr bool kWrites = true;
  Write(Walk& walk, Pair pair) : Step(walk), pair_(pair) {}

  void open(int64_t t) override {
    const Precision& p = state_.precision;
    for (int64_t i = 0; i < packs_; ++i) {
      const Pack key = row_pack(pair_.k->value, t, i);
      const Pack variance = row_pack(pair_.k->variance, t, i) + p.underflow;
      factors_[i] = {key, kRoundings * p.operand * (key * key) + variance, key * key + variance};
    }
  }

  void enter(const Place& place) {
    const double* value = &pair_.v->value(place.t, place.panel.begin);
    const double* variance = &pair_.v->variance(place.t, place.panel.begin);
    const double ties = state_.pace.ties[place.t];
    const double underflow = state_.precision.underflow;
    const int64_t count = place.panel.size();
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) {
      value2_[j] = ties * square(value[j]);
      variance_[j] = ties * (variance[j] + underflow);
    }
  }

  template <size_t N>
  auto visitor(const Place& place, int64_t j) const {
    const auto value = block_of<N>(row_of(pair_.v->value, place.t), j);
    const auto value2 = block_of<N>(value2_.data(), j - place.panel.begin);
    const auto variance = block_of<N>(variance_.data(), j - place.panel.begin);
    return visiting([=, f = factors_.get()](int64_t i, Cells<N>& x) {
      unrolled<N>([&](size_t n) {
        x.s[n] += f[i].key * value[n];
        x.w[n] = x.w[n] + f[i].by_value2 * value2[n] + f[i].by_variance * variance[n];
      });
    });
  }

 private:
  // A term is rounded this often on its way into a chunk's sum: k eᵍ and q·k.
  static constexpr double kRoundings = 2;

  struct Factors {
    Pack key, by_value2, by_variance;
  };
  Pair pair_;
  ByKey<Factors> factors_{new Factors[packs_]};
  ByValue value2_;
  ByValue variance_;
};

// An error that was read from the state is written back along k. That erases an element's own
// error, as the pace has it, but is new to one that had less or that decays faster than what was
// read. Outside the delta rule, the reading skips the token's decay.
class Leak final : public Step {
 public:
  static constexpr bool kWrites = true;
  Leak(Walk& walk, const Matrix& k, const Matrix& variance)
      : Step(walk), k_(k), variance_(variance) {}

  void open(int64_t t) override {
    const Decays& decays = *state_.pace.decays;
    const double slowest = state_.s.is_delta() ? decays.slowest[t] : 1;
    const bool uneven = decays.kept.cols() > 1 && slowest > 0;
    for (int64_t i = 0; i < packs_; ++i) {
      const Pack key = row_pack(k_, t, i);
      const Pack share = uneven ? row_pack(decays.kept, t, i) / slowest : simd::splat(1);
      factors_[i] = {key * key, key * key * (1 - share * share)};
    }
  }

  template <size_t N>
  auto visitor(const Place& place, int64_t j) const {
    const auto variance = block_of<N>(row_of(variance_, place.t), j);
    return visiting([=, f = factors_.get()](int64_t i, Cells<N>& x) {
      unrolled<N>([&](size_t n) {
        x.w[n] = larger(x.w[n] + variance[n] * f[i].faster, variance[n] * f[i].key2);
      });
    });
  }

 private:
  struct Factors {
    Pack key2, faster;
  };
  const Matrix& k_;
  const Matrix& variance_;
  ByKey<Factors> factors_{new Factors[packs_]};
};

}  // namespace attncheck::linear

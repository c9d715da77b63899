// The steps by which a token changes or reads a tile of the state. Their arithmetic is that of
// bounds/state.hpp.
#pragma once

#include "reference/linear/bounds/state.hpp"
#include "reference/linear/scan/tile.hpp"

namespace attncheck::linear {

// A step has a method visitor(t, i), for the pack of key channels that starts at i. Tile::apply
// calls that visitor with (j, cell) for the tile's j-th value channel, and then its `finish` if it
// has one. `before` and `after` are called once for each token.
struct Step {
  Tile& tile;

  void before(int64_t /*t*/) {}
  void after(int64_t /*t*/) {}

  // The tile's part of a row that has one element for each value channel.
  [[nodiscard]] const double* own(const Matrix& x, int64_t t) const {
    return &x(t, tile.channels.begin);
  }
};

inline void operator+=(Cell& sum, const Cell& more) {
  sum.value += more.value;
  sum.variance += more.variance;
}

// For a matrix that has either a column for each key channel or one for all.
inline Pack load_gates(const Matrix& x, int64_t t, int64_t i) {
  return x.cols() == 1 ? Pack::Constant(x(t, 0)) : load_pack(x, t, i);
}

// S ← diag(eᵍ) S. It also finds the largest S² before the decay.
struct Decay : Step {
  struct Visitor {
    Factor<Pack> decay;
    Pack& tile_peak;
    Pack peak = tile_peak;

    void operator()(int64_t /*j*/, Cell& x) {
      peak = peak.max(x.value * x.value);
      x = times(decay, x);
    }
    void finish() { tile_peak = peak; }
  };

  [[nodiscard]] Visitor visitor(int64_t t, int64_t i) const {
    const ErrorGrowth& growth = tile.state.growth;
    return {decay_factor(load_gates(growth.decays->by_channel, t, i),
                         load_gates(growth.noise, t, i), growth.retained[t]),
            tile.peak};
  }
};

// S += k vᵀ
struct Write : Step {
  OuterProduct term;

  [[nodiscard]] auto visitor(int64_t t, int64_t i) const {
    const State& state = tile.state;
    const auto k = write_factor(load_pack(*term.k, t, i), state.growth.repeats[t], state.precision);
    return [k, v = own(term.v->value, t), variance = own(term.v->variance, t),
            underflow = state.precision.underflow](int64_t j, Cell& x) {
      x += times<Pack>(k, {Pack::Constant(v[j]), Pack::Constant(variance[j]) + underflow});
    };
  }
};

// Writes back, along k, the error that a low-rank term has read from the state. Outside the delta
// rule, that readout skips the token's decay.
struct WriteBackError : Step {
  const Matrix& k;
  const Matrix& variance;

  [[nodiscard]] auto visitor(int64_t t, int64_t i) const {
    const Decays& decays = *tile.state.growth.decays;
    const double slowest = tile.state.s.is_delta() ? decays.slowest[t] : 1;
    Pack relative = Pack::Ones();
    if (decays.by_channel.cols() > 1 && slowest > 0) {
      relative = load_pack(decays.by_channel, t, i) / slowest;
    }
    return [relative, key = load_pack(k, t, i), read = own(variance, t)](int64_t j, Cell& x) {
      x.variance = written_back_variance(x.variance, read[j], key, relative);
    };
  }
};

// Sᵀx
struct ReadAlongKeys : Step {
  struct Sums {
    Pack value = Pack::Zero();
    Pack fresh = Pack::Zero();
    Pack inherited = Pack::Zero();
  };

  Readout& readout;
  std::vector<Sums> sums = std::vector<Sums>(tile.channels.size());
  // The part of the last token's variances that does not come from the state's own error.
  Vector fresh = Vector(tile.channels.size());

  auto visitor(int64_t t, int64_t i) {
    const Cell x = load_pack(*readout.x, t, i);
    const Pack size2 = readout.size2.size() > 0 ? load_pack(readout.size2, t, i) : x.value.square();
    const double overlap = 1 + (readout.overlap[t] - 1) * tile.state.growth.unerased[t];
    const auto f = read_factor(x, size2, overlap, tile.state.precision);
    return [f, all = sums.data()](int64_t j, const Cell& s) {
      all[j].value += f.value * s.value;
      all[j].fresh += f.by_value2 * (s.value * s.value);
      all[j].inherited += f.by_variance * s.variance;
    };
  }

  void after(int64_t t) {
    const int64_t first = t * readout.out.value.cols() + tile.channels.begin;
    for (int64_t j = 0; j < fresh.size(); ++j) {
      fresh[j] = sums[j].fresh.sum();
      readout.out.set(first + j, {sums[j].value.sum(), fresh[j] + sums[j].inherited.sum()});
      sums[j] = {};
    }
  }
};

// The visitor that adds up terms(j, cell) over the value channels, into row t of `out`. It goes on
// from the sums of the tile before.
template <class Terms>
struct SumAlongValues {
  const Tile& tile;
  Estimate& out;
  int64_t t;
  int64_t i;
  Terms terms;
  Cell sum = tile.channels.begin > 0 ? load_pack(out, t, i) : Cell{Pack::Zero(), Pack::Zero()};

  void operator()(int64_t j, const Cell& x) { sum += terms(j, x); }
  void finish() {
    store_pack(out.value, t, i, sum.value);
    store_pack(out.variance, t, i, sum.variance);
  }
};

// S x
struct ReadAlongValues : Step {
  Readout& readout;
  std::vector<Factor<double>> factors = std::vector<Factor<double>>(tile.channels.size());

  void before(int64_t t) {
    const int64_t first = t * readout.x->value.cols() + tile.channels.begin;
    for (int64_t j = 0; j < tile.channels.size(); ++j) {
      const Scalar x = readout.x->at(first + j);
      const double size2 = readout.size2.size() > 0 ? readout.size2(first + j) : square(x.value);
      factors[j] = read_factor(x, size2, readout.overlap[t], tile.state.precision);
    }
  }

  auto visitor(int64_t t, int64_t i) {
    const auto terms = [f = factors.data()](int64_t j, const Cell& s) {
      return times<Pack>({Pack::Constant(f[j].value), Pack::Constant(f[j].by_value2),
                          Pack::Constant(f[j].by_variance)},
                         s);
    };
    return SumAlongValues<decltype(terms)>{tile, readout.out, t, i, terms};
  }
};

// Finds the state's `mean_squares`.
struct FindMeanSquares : Step {
  double share = 1 / double(tile.state.now.value.rows());

  auto visitor(int64_t t, int64_t i) {
    const auto terms = [weight = share](int64_t /*j*/, const Cell& s) {
      return Cell{weight * (s.value * s.value), weight * s.variance};
    };
    return SumAlongValues<decltype(terms)>{tile, tile.state.mean_squares, t, i, terms};
  }
};

}  // namespace attncheck::linear

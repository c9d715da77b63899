// From products to the scores that enter the softmax: softcap, ALiBi, biases and masks.
// docs/error-model.md derives their errors.
#include "reference/softmax/tiling/tile.hpp"

#include "reference/cosine/unit_vectors.hpp"

namespace attncheck::softmax {
namespace {

constexpr double kTanhError = 0x1p-21;             // absolute: of 1 − 2 / (exp(2x) + 1)
constexpr double kApproximateTanhError = 0x1p-11;  // relative: of tanh.approx

// Calls visit(query, keys, at) for each of the tile's queries. at(key) is that pair's line and
// column.
template <class Visit>
void each_query(const Tile& tile, Visit visit) {
  const std::vector<Query>& queries = tile.slice.queries;
  if (tile.along_query) {
    const Range keys = tile.columns.ranges[0];
    for (int64_t i = 0; i < tile.lines.size(); ++i) {
      visit(queries[tile.lines.begin + i], keys,
            [=](int64_t key) { return std::pair(i, key - keys.begin); });
    }
  } else {
    const Range keys = tile.lines;
    for (int64_t column = 0; column < tile.columns.size(); ++column) {
      visit(queries[tile.columns.rows[column]], keys,
            [=](int64_t key) { return std::pair(key - keys.begin, column); });
    }
  }
}

Range window_within(const Query& query, Range keys) {
  const int64_t begin = std::clamp(query.begin, keys.begin, keys.end);
  return {begin, std::clamp(query.end, begin, keys.end)};
}

// The relative variance that storing a score adds, where the profile stores scores.
double storing_variance(const Numerics& numerics) {
  return numerics.scores ? variance_of(numerics.work) : 0;
}

// c tanh(s / c), and its derivative.
[[gnu::flatten]] void cap(Tile& tile) {
  const Numerics& numerics = tile.slice.numerics;
  const double c = tile.slice.softcap;
  const double storing = storing_variance(numerics);
  const bool approximate = numerics.approximate_tanh && numerics.work.digits < kFp32.digits;
  const double of_tanh = approximate ? square(kApproximateTanhError) / 3 : 0;
  tile.slope = Lines(tile.lines.size(), tile.columns.size());
  tile.s.update([&, per_c = 1 / c](int64_t i, int64_t j, const Uncertain& s) {
    const Pack t = tanh(s.value * per_c);
    const Pack steepest = (1 - square(tanh(max(abs(s.value) - reach(s), 0) * per_c))) * per_c;
    const Uncertain error{.variance = square(steepest) * s.variance + of_tanh * square(t) +
                                      3 * storing * square(max(abs(t), numerics.work.min_normal)),
                          .bias = steepest * s.bias + kTanhError + 4 * kU * abs(t)};
    const Pack twice = 2 * (abs(t) + reach(error));
    tile.slope[i].set(j, {.value = 1 - t * t,
                          .variance = square(twice) * error.variance,
                          .bias = twice * error.bias + 2 * kU});
    return Uncertain{.value = c * t, .variance = c * c * error.variance, .bias = c * error.bias};
  });
}

// ALiBi and the bias.
void add_biases(Tile& tile) {
  const auto stored = [storing = storing_variance(tile.slice.numerics),
                       least = tile.slice.numerics.work.min_normal](double x) {
    return storing * square(std::max(std::abs(x), least));
  };
  const auto add = [&](Scalar& s, double term, double size) {
    s.bias += 2 * kU * (std::abs(s.value) + std::abs(size));
    s.value += term;
    s.variance += stored(s.value);
  };
  const double bias_variance = tile.slice.bias_variance;
  each_query(tile, [&](const Query& query, Range keys, auto at) {
    if (query.slope == 0 && query.bias == nullptr) return;
    Lines& scores = tile.s.spell_out();
    const Range window = window_within(query, keys);
    for (int64_t key = window.begin; key < window.end; ++key) {
      const auto [i, column] = at(key);
      Scalar s = scores.at(i, column);
      if (query.slope != 0) {
        // Under a causal mask FlashAttention adds slope · key, and leaves out the rest, which a row
        // shares.
        const double term = -query.slope * double(std::abs(query.position - key));
        add(s, term, query.slope * double(std::abs(query.position) + key));
        s.variance += stored(term);
      }
      if (query.bias != nullptr) {
        add(s, query.bias[key], query.bias[key]);
        s.variance += bias_variance * square(query.bias[key]);
      }
      scores.set(i, column, s);
    }
  });
}

// A bias of −∞ has hidden its pair already.
void hide(Tile& tile) {
  Grid& s = tile.s.lines.value;
  each_query(tile, [&](const Query& query, Range keys, auto at) {
    const auto score = [&](int64_t key) -> double& { return s.row(at(key).first)[at(key).second]; };
    const Range window = window_within(query, keys);
    for (int64_t key = keys.begin; key < window.begin; ++key) score(key) = -kInfinity;
    for (int64_t key = window.end; key < keys.end; ++key) score(key) = -kInfinity;
    if (query.mask.empty()) return;
    constexpr std::array<double, 2> kMost{-kInfinity, kInfinity};  // a branch would be a guess
    for (int64_t key = window.begin; key < window.end; ++key) {
      score(key) = std::min(kMost[size_t{query.mask[key]}], score(key));
    }
  });
  for (int64_t i = 0; i < s.rows(); ++i) {
    std::fill(s.row(i) + s.columns(), s.row(i) + s.packs() * kLanes, -kInfinity);
  }
}

Grid gather_keep(const Tile& tile) {
  Grid keep = Grid::zeros(tile.lines.size(), tile.columns.size());
  each_query(tile, [&](const Query& query, Range keys, auto at) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      keep.row(at(key).first)[at(key).second] = query.keep[key];
    }
  });
  return keep;
}

}  // namespace

Dropout::Dropout(const Slice& slice)
    : u_(slice.weight_format().u()), min_normal_(slice.weight_format().min_normal) {
  // 1 − rate has the absolute error of a rate in fp32.
  const double boost = 1 / (1 - slice.dropout);
  kept_ = {.value = boost,
           .bias = (3 + boost) * kU * boost + std::abs(slice.weight_format().round(boost) - boost)};
}

Tile make_tile(const Slice& slice, bool along_query, Range lines, std::vector<Range> columns) {
  Tile tile{.slice = slice,
            .along_query = along_query,
            .lines = lines,
            .columns = Columns(std::move(columns))};
  tile.s =
      dot_products(tile.down(), lines, tile.across(), tile.columns, slice.scale, slice.numerics);
  add_length_errors(tile);
  if (slice.softcap > 0) cap(tile);
  add_biases(tile);
  hide(tile);
  if (slice.dropout > 0) tile.keep = gather_keep(tile);
  if (!slice.d_o.value) return tile;

  tile.dp = dot_products(along_query ? slice.d_o : slice.v, lines,
                         along_query ? slice.v : slice.d_o, tile.columns, 1, slice.numerics);
  if (tile.keep) {
    tile.dp.update([&, drop = Dropout(slice)](int64_t i, int64_t j, const Uncertain& dp) {
      return drop(dp, tile.keep[i][j]);
    });
  }
  return tile;
}

Scalar sink_score(const Slice& slice, const Query& query) {
  if (std::isinf(query.sink)) return {.value = query.sink};
  return {.value = query.sink, .variance = slice.sink_variance * square(query.sink)};
}

}  // namespace attncheck::softmax

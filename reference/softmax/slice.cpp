// S = c Q Kᵀ, P = softmax(S), O = P V; dV = Pᵀ dO, dP = dO Vᵀ, dS = P (dP − Δ), dQ = c dS K and
// dK = c dSᵀ Q. A tile holds whole lines of the sum that it forms, so that ties can be counted.
#include "reference/softmax/slice.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attncheck {
namespace {

constexpr double kU = kFp32.u();
constexpr double kLogError = 0x1p-20;
constexpr double kLazyRescale = 256;  // a kernel may let its weights grow to this before rescaling

Format weight_format(const Numerics& numerics) { return numerics.weights ? numerics.work : kFp32; }

// Rounds P or dS, which tf32 may also truncate.
void round_weights(Lines& x, const Format& format, const Numerics& numerics) {
  round_lines(x, format);
  if (numerics.tf32_operands) x.variance += square(kTf32.u()) / 3 * x.value.square();
}

// c dS may be rounded with or without its factor c, and dropout's.
void round_score_gradients(Lines& ds, const Slice& slice) {
  const double scale = std::abs(slice.scale);
  Format format = weight_format(slice.numerics());
  format.min_normal *= std::max(scale, 1.0) / (1 - slice.dropout);
  if (scale > 0) format.max *= std::min(scale, 1.0);
  round_weights(ds, format, slice.numerics());
}

// Whether a sum of dS times a factor can overflow fp32, before the scale is applied or after.
bool sum_overflows(const Lines& ds, const Factor& factor, double scale) {
  if (ds.value.size() == 0 || scale == 0) return false;
  const double weight = (ds.value.abs() + ds.bias).rowwise().sum().maxCoeff();
  return weight * factor.largest > kFp32.max * std::min(std::abs(scale), 1.0);
}

// Completes the LSE's error, and adds that of the denominator to O. `score_variance` is P's before
// it was rounded.
void normalise(Slice& slice, Range rows, const Lines& s, const Lines& p,
               const Matrix& score_variance, QueryTile& tile) {
  const Numerics& numerics = slice.numerics();
  const Matrix none = Matrix::Zero(rows.size(), 1);
  tile.lse = {
      .value = none, .variance = none, .bias = none, .coherence = Vector::Ones(rows.size())};
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.states[rows.begin + i];
    tile.lse.value(i) = query.lse.value;
    const double n = query.terms;
    if (n == 0) continue;
    double variance = (score_variance.row(i) * p.ties.row(i)).sum() + query.sink.variance;
    double bias = (query.wide ? 0 : query.lse.bias) + (n + 2) * kU;
    if (numerics.rounded_sum) {
      variance = (p.variance.row(i) * p.ties.row(i)).sum() + query.sink.variance +
                 variance_of(numerics.work) * square(query.sink.value);
      bias +=
          query.wide ? numerics.work.u() : p.bias.row(i).sum() + query.sink.bias - query.lse.bias;
    }
    if (numerics.half_sums) variance += variance_of(numerics.work) * n * std::max(n / 64, 1.0);
    tile.o.variance.row(i) += variance * tile.o.value.row(i).square();
    tile.o.bias.row(i) += bias * tile.o.value.row(i).abs();

    query.lse.variance = variance;
    query.lse.bias = (query.wide ? query.lse.bias : 0) + bias + kLogError +
                     4 * kU * (std::abs(query.top) + query.log_sum);
    // An error that all the scores share cancels in P, but not in the LSE.
    const bool shared = s.shared[i] > 0 || numerics.scores;
    tile.lse.variance(i) = variance + (shared ? square(score_variance.row(i).sqrt().sum()) : 0);
    tile.lse.bias(i) = query.lse.bias;

    // A 16-bit denominator can stall far below the true one.
    if (!query.wide && reach(query.lse) > kLinearLimit) {
      query.wide = true;
      const double excess =
          std::expm1(std::min(reach(query.lse), std::log(n + 1))) - reach(query.lse);
      tile.o.bias.row(i) += std::max(excess, 0.0) * tile.o.value.row(i).abs();
    }

    const double unnormalised = slice.v.largest * std::exp(query.log_sum);
    tile.o.overflows |=
        unnormalised * kLazyRescale > kFp32.max ||
        ((numerics.half_sums || numerics.block_sums) && unnormalised > numerics.work.max);
  }
  tile.lse.overflows = s.overflows;
}

// Δ is either Σ P dP, or Σ dO O with the stored O, into which the errors of P enter as Σ δP dP.
// Returns whether the stored O can overflow, as dropout's factor can make it.
bool find_deltas(Slice& slice, Range rows, const Lines& p, const Lines& dp, const Sums& o) {
  const Numerics& numerics = slice.numerics();
  Lines stored = Lines::zeros(rows.size(), o.value.cols());
  stored.value = o.value;
  round_lines(stored, slice.stored);
  stored.variance += o.variance + o.bias.square();
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.states[rows.begin + i];
    const auto d_o = slice.d_o.value.row(rows.begin + i);
    query.delta.value = (d_o * o.value.row(i)).sum();
    query.delta.variance = (p.variance.row(i) * p.ties.row(i) * dp.value.row(i).square()).sum() +
                           square((p.value.row(i) * dp.variance.row(i).sqrt()).sum()) +
                           (stored.variance.row(i) * stored.ties.row(i) * d_o.square()).sum() +
                           query.lse.variance * square(query.delta.value);
    query.delta.bias = (p.bias.row(i) * dp.value.row(i).abs()).sum() +
                       (p.value.row(i) * dp.bias.row(i)).sum() +
                       (stored.bias.row(i) * d_o.abs()).sum() +
                       (query.terms + d_o.size()) * numerics.step * std::abs(query.delta.value);
  }
  return ((o.value.abs() + o.bias + kReach * o.variance.sqrt()) > slice.stored.max).any();
}

// A tile of pairs, with queries down and keys across, or the other way round.
struct Tile {
  const Slice& slice;
  Range keys;
  std::vector<int64_t> rows;  // of the slice
  bool along_query;           // a line belongs to one query

  // Calls visit(i, j, row, key) for element (i, j) of each pair, visible or not.
  template <class Visit>
  void each(Visit visit) const {
    const int64_t count = std::ssize(rows);
    for (int64_t i = 0; i < (along_query ? count : keys.size()); ++i) {
      for (int64_t j = 0; j < (along_query ? keys.size() : count); ++j) {
        visit(i, j, rows[along_query ? i : j], keys.begin + (along_query ? j : i));
      }
    }
  }
};

// Turns scaled products into scores, with −∞ for hidden pairs. Returns the softcap's derivative.
Lines finish_scores(const Tile& tile, Lines& s) {
  const Scoring& scoring = tile.slice.scoring;
  Lines slope = scoring.softcap > 0 ? Lines::zeros(s.value.rows(), s.value.cols()) : Lines{};
  tile.each([&](int64_t i, int64_t j, int64_t row, int64_t key) {
    const Query& query = tile.slice.queries[row];
    if (!query.sees(key)) return assign(s, i, j, {.value = -INFINITY});
    if (scoring.softcap > 0) {
      const Capped capped = cap(element(s, i, j), scoring);
      assign(s, i, j, capped.score);
      assign(slope, i, j, capped.slope);
    }
    if (query.slope != 0 || query.bias != nullptr) {
      assign(s, i, j, add_biases(element(s, i, j), query, key, scoring));
    }
  });
  return slope;
}

// Multiplies P or dP by keep / (1 − rate). Like a weight, that factor may be rounded, and so may
// the product once more.
void drop(const Tile& tile, Lines& x) {
  if (tile.slice.dropout == 0) return;
  // 1 − rate has the absolute error of a rate in fp32.
  const double boost = 1 / (1 - tile.slice.dropout);
  const Format format = weight_format(tile.slice.numerics());
  const Scalar kept{.value = boost,
                    .bias = (3 + boost) * kU * boost + std::abs(format.round(boost) - boost)};
  tile.each([&](int64_t i, int64_t j, int64_t row, int64_t key) {
    const bool keeps = tile.slice.queries[row].keep[key] == 1;
    Scalar y = keeps ? product(element(x, i, j), kept) : Scalar{};
    if (y.value != 0)
      y.variance += square(std::min(format.ulp(y.value) / 2, std::abs(y.value))) / 3;
    assign(x, i, j, y);
  });
}

// Without a running maximum, weights underflow before they are normalised, into `format`.
void add_underflow(const Tile& tile, const Format& format, Lines& p) {
  if (std::isinf(tile.slice.fixed_shift)) return;
  const double step = std::max(format.u() * format.min_normal, kFp32.min_normal);
  tile.each([&](int64_t i, int64_t j, int64_t row, int64_t) {
    const double gain =
        std::exp(std::min(tile.slice.fixed_shift - tile.slice.states[row].lse.value, 200.0));
    p.bias(i, j) += std::min(p.value(i, j), step * gain);
  });
}

// The relative error that a query's LSE gives to all its weights, as far as it is linear.
double common_error(const QueryState& query) { return query.wide ? 0 : query.lse.bias; }

// dS of a bias or a sink, which no sum along the query follows: it takes all of that query's
// errors.
Scalar parameter_gradient(const Scalar& p, const Scalar& dp, const QueryState& query,
                          const Numerics& numerics) {
  Scalar ds = score_gradient(p, dp, query, 1, false);
  const Format format = weight_format(numerics);
  ds.bias += common_error(query) * std::abs(ds.value) +
             format.u() * std::max(std::abs(ds.value) + reach(ds), format.min_normal) +
             kFp32.min_normal;
  return ds;
}

struct Backward {
  Lines p;   // before dropout
  Lines ds;  // times the scale and the softcap's derivative
};

// `dp` has been through dropout.
Backward backward_lines(const Tile& tile, const Lines& s, const Lines& slope, const Lines& dp) {
  const Slice& slice = tile.slice;
  const auto each_visible = [&](auto visit) {
    tile.each([&](int64_t i, int64_t j, int64_t row, int64_t) {
      if (s.value(i, j) > -INFINITY) visit(i, j, slice.states[row]);
    });
  };
  Lines p = Lines::zeros(s.value.rows(), s.value.cols());
  each_visible([&](int64_t i, int64_t j, const QueryState& query) {
    assign(p, i, j, recomputed_weight(element(s, i, j), query, slice.numerics()));
  });
  p.ties = s.ties;
  p.shared = s.shared;
  p.overflows = s.overflows;
  round_weights(p, weight_format(slice.numerics()), slice.numerics());
  add_underflow(tile, kFp32, p);

  Lines ds = p;
  each_visible([&](int64_t i, int64_t j, const QueryState& query) {
    Scalar x =
        score_gradient(element(p, i, j), element(dp, i, j), query, slice.scale, tile.along_query);
    if (slice.scoring.softcap > 0) {
      x = product(x, element(slope, i, j));
      x.bias +=
          std::abs(slice.scale) * p.value(i, j) * reach(query.delta) * reach(element(slope, i, j));
    }
    assign(ds, i, j, x);
  });
  ds.ties = ds.ties.max(dp.ties);
  ds.overflows |= dp.overflows;
  // A scale of 0 or a softcap hides dS from the check of its rounding, and a kernel may round dS
  // first.
  if (slice.scale == 0 || slice.scoring.softcap > 0) {
    const Format format = weight_format(slice.numerics());
    each_visible([&](int64_t i, int64_t j, const QueryState& query) {
      const Scalar unscaled = score_gradient(element(p, i, j), element(dp, i, j), query, 1, false);
      ds.overflows |= std::abs(unscaled.value) + reach(unscaled) > format.max;
    });
  }
  round_score_gradients(ds, slice);
  return {std::move(p), std::move(ds)};
}

void find_parameter_gradients(const Tile& pairs, const Lines& p, const Lines& dp, QueryTile& tile) {
  const Slice& slice = pairs.slice;
  for (const int64_t row : pairs.rows) {
    const Scalar sink = sink_score(slice.queries[row], slice.scoring);
    if (std::isinf(sink.value)) break;
    const QueryState& query = slice.states[row];
    tile.dsinks.push_back(parameter_gradient(recomputed_weight(sink, query, slice.numerics()), {},
                                             query, slice.numerics()));
  }
  if (!slice.wants_dbias) return;
  tile.dbias = Lines::zeros(p.value.rows(), p.value.cols());
  tile.dbias.overflows = tile.dq.overflows;
  pairs.each([&](int64_t i, int64_t j, int64_t row, int64_t key) {
    if (!slice.queries[row].sees(key)) return;
    assign(tile.dbias, i, j,
           parameter_gradient(element(p, i, j), element(dp, i, j), slice.states[row],
                              slice.numerics()));
  });
}

}  // namespace

QueryTile query_tile(Slice& slice, Range rows) {
  const Numerics& numerics = slice.numerics();
  const Range keys{.begin = slice.queries[rows.begin].begin,
                   .end = slice.queries[rows.end - 1].end};
  Tile pairs{
      .slice = slice, .keys = keys, .rows = std::vector<int64_t>(rows.size()), .along_query = true};
  std::iota(pairs.rows.begin(), pairs.rows.end(), rows.begin);

  Lines s = dot_products(slice.q, rows, slice.k, {keys}, slice.scale, numerics);
  const UnitRows unit_q{slice.q, slice.q_lengths, {rows}};
  const UnitRows unit_k{slice.k, slice.k_lengths, {keys}};
  add_length_errors(s, unit_q, unit_k, slice.scale);
  const Lines slope = finish_scores(pairs, s);
  Lines p = Lines::zeros(rows.size(), keys.size());
  p.ties = s.ties;  // equal keys are cast alike, also where a bias sets their weights apart
  for (int64_t i = 0; i < rows.size(); ++i) {
    const Scalar sink = sink_score(slice.queries[rows.begin + i], slice.scoring);
    slice.states[rows.begin + i] = softmax_line(s, i, sink, numerics, p);
  }
  const Matrix score_variance = p.variance;
  round_weights(p, weight_format(numerics), numerics);
  add_underflow(pairs, weight_format(numerics), p);
  p.overflows = s.overflows;
  Lines dropped = slice.dropout > 0 ? p : Lines{};
  drop(pairs, dropped);
  QueryTile tile{.keys = keys,
                 .o = weighted_sums(slice.dropout > 0 ? dropped : p, slice.v, {keys}, numerics,
                                    Partials::anywhere)};
  normalise(slice, rows, s, p, score_variance, tile);
  if (slice.d_o.value.size() == 0) return tile;

  Lines dp = dot_products(slice.d_o, rows, slice.v, {keys}, 1, numerics);
  drop(pairs, dp);
  tile.delta_overflows = find_deltas(slice, rows, p, dp, tile.o) || tile.o.overflows;
  const Backward backward = backward_lines(pairs, s, slope, dp);
  tile.dq = weighted_sums(backward.ds, slice.k, {keys}, numerics, Partials::none);
  tile.dq.overflows |= tile.delta_overflows || sum_overflows(backward.ds, slice.k, slice.scale);
  if (slice.scoring.softcap > 0) p.value *= slope.value;
  Matrix shift =  // of dQ, by one σ of Δ
      p.value.matrix() * slice.k.value.middleRows(keys.begin, keys.size()).matrix();
  for (int64_t i = 0; i < rows.size(); ++i) {
    const QueryState& query = slice.states[rows.begin + i];
    shift.row(i) *= slice.scale * std::sqrt(query.delta.variance);
    tile.dq.variance.row(i) +=
        shift.row(i).square() + query.lse.variance * tile.dq.value.row(i).square();
    tile.dq.bias.row(i) += common_error(query) * tile.dq.value.row(i).abs();
  }
  find_parameter_gradients(pairs, backward.p, dp, tile);
  remove_radial_part(tile.dq, backward.ds, unit_q, unit_k, shift, numerics);
  return tile;
}

KeyTile key_tile(const Slice& slice, Range keys) {
  const Numerics& numerics = slice.numerics();
  const std::span head(slice.queries.data(), slice.per_head);
  const auto count = [&](auto before) {
    return std::partition_point(head.begin(), head.end(), before) - head.begin();
  };
  const int64_t first = count([&](const Query& query) { return query.end <= keys.begin; });
  const int64_t end =
      std::max(first, count([&](const Query& query) { return query.begin < keys.end; }));

  std::vector<Range> heads;
  Tile pairs{.slice = slice, .keys = keys, .along_query = false};
  double common = 0;
  for (int64_t start = 0; start < std::ssize(slice.states); start += slice.per_head) {
    heads.push_back({.begin = start + first, .end = start + end});
    for (int64_t row = start + first; row < start + end; ++row) {
      pairs.rows.push_back(row);
      common = std::max(common, common_error(slice.states[row]));
    }
  }

  Lines s = dot_products(slice.k, keys, slice.q, heads, slice.scale, numerics);
  const UnitRows unit_k{slice.k, slice.k_lengths, {keys}};
  const UnitRows unit_q{slice.q, slice.q_lengths, heads};
  add_length_errors(s, unit_k, unit_q, slice.scale);
  const Lines slope = finish_scores(pairs, s);
  Lines dp = dot_products(slice.v, keys, slice.d_o, heads, 1, numerics);
  drop(pairs, dp);
  auto [p, ds] = backward_lines(pairs, s, slope, dp);
  drop(pairs, p);
  KeyTile tile{.dk = weighted_sums(ds, slice.q, heads, numerics, Partials::each_range),
               .dv = weighted_sums(p, slice.d_o, heads, numerics, Partials::each_range)};
  tile.dk.overflows |= sum_overflows(ds, slice.q, slice.scale);
  tile.dv.overflows |= sum_overflows(p, slice.d_o, 1);
  tile.dk.bias += common * tile.dk.value.abs();
  tile.dv.bias += common * tile.dv.value.abs();
  remove_radial_part(tile.dk, ds, unit_k, unit_q, {}, numerics);
  return tile;
}

}  // namespace attncheck

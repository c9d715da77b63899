// S = c Q Kᵀ, P = softmax(S), O = P V; dV = Pᵀ dO, dP = dO Vᵀ, dS = P (dP − Δ), dQ = c dS K and
// dK = c dSᵀ Q. A tile holds whole lines of the sum that it forms, so that ties can be counted.
#include "reference/softmax_slice.hpp"

#include <algorithm>
#include <cmath>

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

// c dS may be rounded with or without its factor c.
void round_score_gradients(Lines& ds, const Slice& slice) {
  const double scale = std::abs(slice.scale);
  Format format = weight_format(slice.numerics);
  format.min_normal *= std::max(scale, 1.0);
  if (scale > 0) format.max *= std::min(scale, 1.0);
  round_weights(ds, format, slice.numerics);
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
  const Numerics& numerics = slice.numerics;
  const Matrix none = Matrix::Zero(rows.size(), 1);
  tile.lse = {
      .value = none, .variance = none, .bias = none, .coherence = Vector::Ones(rows.size())};
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.queries[rows.begin + i];
    tile.lse.value(i) = query.lse.value;
    const double n = tile.o.terms[i];
    if (n == 0) continue;
    double variance = (score_variance.row(i) * p.ties.row(i)).sum();
    double bias = (query.wide ? 0 : query.lse.bias) + (n + 2) * kU;
    if (numerics.rounded_sum) {
      variance = (p.variance.row(i) * p.ties.row(i)).sum();
      bias += query.wide ? numerics.work.u() : p.bias.row(i).sum() - query.lse.bias;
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
void find_deltas(Slice& slice, Range rows, const Lines& p, const Lines& dp, const Sums& o) {
  const Numerics& numerics = slice.numerics;
  Lines stored = Lines::zeros(rows.size(), o.value.cols());
  stored.value = o.value;
  round_lines(stored, slice.stored);
  stored.variance += o.variance + o.bias.square();
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.queries[rows.begin + i];
    const auto d_o = slice.d_o.value.row(rows.begin + i);
    query.delta.value = (d_o * o.value.row(i)).sum();
    query.delta.variance = (p.variance.row(i) * p.ties.row(i) * dp.value.row(i).square()).sum() +
                           square((p.value.row(i) * dp.variance.row(i).sqrt()).sum()) +
                           (stored.variance.row(i) * stored.ties.row(i) * d_o.square()).sum() +
                           query.lse.variance * square(query.delta.value);
    query.delta.bias = (p.bias.row(i) * dp.value.row(i).abs()).sum() +
                       (p.value.row(i) * dp.bias.row(i)).sum() +
                       (stored.bias.row(i) * d_o.abs()).sum() +
                       (o.terms[i] + d_o.size()) * numerics.step * std::abs(query.delta.value);
  }
}

// P and c dS for a tile in either direction. query_at(i, j) is null where the pair is hidden.
template <class QueryAt>
std::pair<Lines, Lines> backward_lines(const Slice& slice, const Lines& s, const Lines& dp,
                                       bool along_query, QueryAt query_at) {
  const auto each_visible = [&](auto visit) {
    for (int64_t i = 0; i < s.value.rows(); ++i) {
      for (int64_t j = 0; j < s.value.cols(); ++j) {
        if (const QueryState* query = query_at(i, j)) visit(i, j, *query);
      }
    }
  };
  Lines p = Lines::zeros(s.value.rows(), s.value.cols());
  each_visible([&](int64_t i, int64_t j, const QueryState& query) {
    assign(p, i, j, recomputed_weight(element(s, i, j), query, slice.numerics));
  });
  p.ties = s.ties;
  p.shared = s.shared;
  p.overflows = s.overflows;
  round_weights(p, weight_format(slice.numerics), slice.numerics);

  Lines ds = p;
  each_visible([&](int64_t i, int64_t j, const QueryState& query) {
    assign(ds, i, j,
           score_gradient(element(p, i, j), element(dp, i, j), query, slice.scale, along_query));
  });
  ds.ties = ds.ties.max(dp.ties);
  ds.overflows |= dp.overflows;
  // A scale of 0 hides dS from the check of its rounding, and a kernel may round dS first.
  if (slice.scale == 0) {
    const Format format = weight_format(slice.numerics);
    each_visible([&](int64_t i, int64_t j, const QueryState& query) {
      const Scalar unscaled = score_gradient(element(p, i, j), element(dp, i, j), query, 1, false);
      ds.overflows |= std::abs(unscaled.value) + reach(unscaled) > format.max;
    });
  }
  round_score_gradients(ds, slice);
  return {std::move(p), std::move(ds)};
}

// The relative error that a query's LSE gives to all its weights, as far as it is linear.
double common_error(const QueryState& query) { return query.wide ? 0 : query.lse.bias; }

}  // namespace

QueryTile query_tile(Slice& slice, Range rows) {
  const Numerics& numerics = slice.numerics;
  const Range* visible = &slice.visible[rows.begin % std::ssize(slice.visible)];
  const Range keys{.begin = visible[0].begin, .end = visible[rows.size() - 1].end};

  const Lines s = dot_products(slice.q, rows, slice.k, {keys}, slice.scale, numerics);
  Lines p = Lines::zeros(rows.size(), keys.size());
  for (int64_t i = 0; i < rows.size(); ++i) {
    const Range own{.begin = visible[i].begin - keys.begin, .end = visible[i].end - keys.begin};
    slice.queries[rows.begin + i] = softmax_line(s, i, own, numerics, p);
  }
  const Matrix score_variance = p.variance;
  round_weights(p, weight_format(numerics), numerics);
  p.overflows = s.overflows;
  QueryTile tile{.o = weighted_sums(p, slice.v, {keys}, numerics, Partials::anywhere)};
  normalise(slice, rows, s, p, score_variance, tile);
  if (slice.d_o.value.size() == 0) return tile;

  const Lines dp = dot_products(slice.d_o, rows, slice.v, {keys}, 1, numerics);
  find_deltas(slice, rows, p, dp, tile.o);
  const Lines ds = backward_lines(slice, s, dp, true, [&](int64_t i, int64_t j) {
                     const int64_t key = keys.begin + j;
                     const bool seen = key >= visible[i].begin && key < visible[i].end;
                     return seen ? &slice.queries[rows.begin + i] : nullptr;
                   }).second;
  tile.dq = weighted_sums(ds, slice.k, {keys}, numerics, Partials::none);
  tile.dq.overflows |= tile.o.overflows || sum_overflows(ds, slice.k, slice.scale);
  const Matrix mean_key =
      p.value.matrix() * slice.k.value.middleRows(keys.begin, keys.size()).matrix();
  for (int64_t i = 0; i < rows.size(); ++i) {
    const QueryState& query = slice.queries[rows.begin + i];
    tile.dq.variance.row(i) += query.delta.variance * (slice.scale * mean_key.row(i)).square() +
                               query.lse.variance * tile.dq.value.row(i).square();
    tile.dq.bias.row(i) += common_error(query) * tile.dq.value.row(i).abs();
  }
  return tile;
}

KeyTile key_tile(const Slice& slice, Range keys) {
  const Numerics& numerics = slice.numerics;
  const auto& visible = slice.visible;
  const auto count = [&](auto before) {
    return std::partition_point(visible.begin(), visible.end(), before) - visible.begin();
  };
  const int64_t first = count([&](const Range& seen) { return seen.end <= keys.begin; });
  const int64_t end =
      std::max(first, count([&](const Range& seen) { return seen.begin < keys.end; }));

  std::vector<Range> heads;
  std::vector<std::pair<Range, const QueryState*>> columns;
  double common = 0;
  for (int64_t start = 0; start < std::ssize(slice.queries); start += std::ssize(visible)) {
    heads.push_back({.begin = start + first, .end = start + end});
    for (int64_t i = first; i < end; ++i) {
      columns.emplace_back(visible[i], &slice.queries[start + i]);
      common = std::max(common, common_error(slice.queries[start + i]));
    }
  }

  const Lines s = dot_products(slice.k, keys, slice.q, heads, slice.scale, numerics);
  const Lines dp = dot_products(slice.v, keys, slice.d_o, heads, 1, numerics);
  const auto [p, ds] = backward_lines(slice, s, dp, false, [&](int64_t i, int64_t j) {
    const auto& [seen, query] = columns[j];
    return keys.begin + i >= seen.begin && keys.begin + i < seen.end ? query : nullptr;
  });
  KeyTile tile{.dk = weighted_sums(ds, slice.q, heads, numerics, Partials::each_range),
               .dv = weighted_sums(p, slice.d_o, heads, numerics, Partials::each_range)};
  tile.dk.overflows |= sum_overflows(ds, slice.q, slice.scale);
  tile.dv.overflows |= sum_overflows(p, slice.d_o, 1);
  tile.dk.bias += common * tile.dk.value.abs();
  tile.dv.bias += common * tile.dv.value.abs();
  return tile;
}

}  // namespace attncheck

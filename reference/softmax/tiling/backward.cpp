// dS = P (dP − Δ) with a recomputed P; then dQ = c dS K along the queries' lines, and dK = c dSᵀ Q
// and dV = Pᵀ dO along the keys'.
#include <span>

#include "reference/cosine/unit_vectors.hpp"
#include "reference/softmax/tiling/tile.hpp"

namespace attncheck::softmax {
namespace {

// The queries of a line's packs.
struct Queries {
  const Recalled* first;
  int64_t stride;  // 0 along one query
  bool some_wide;

  const Recalled& operator[](int64_t j) const { return first[j * stride]; }
};

// c dS may be rounded with or without its factor c, and dropout's.
Format score_gradient_format(const Slice& slice) {
  const double scale = std::abs(slice.scale);
  Format format = slice.weight_format();
  format.min_normal *= std::max(scale, 1.0) / (1 - slice.dropout);
  if (scale > 0) format.max *= std::min(scale, 1.0);
  return format;
}

// dS of a bias or a sink, which no sum along the query follows: it takes all of that query's
// errors.
Uncertain parameter_gradient(const Uncertain& p, const Uncertain& dp, const Recalled& query,
                             const Format& format) {
  Uncertain ds = score_gradient(p, dp, query.delta, 1, false);
  ds.bias += query.common_error * abs(ds.value) +
             format.u() * max(abs(ds.value) + reach(ds), format.min_normal) + kFp32.min_normal;
  return ds;
}

// A view of a line of the recomputed P, after its rounding and before dropout.
struct Weights {
  Rounded rounded;
  Queries queries;
  bool may_underflow;

  Uncertain operator[](int64_t j) const {
    Uncertain p = rounded[j];
    if (may_underflow) p.bias += min(p.value, underflow_step(kFp32) * queries[j].underflow);
    return p;
  }
};

// Forms dS · K or dSᵀ · Q, line by line. dS includes the scale and the softcap's derivative, and
// takes the place of dP.
class Backward {
 public:
  explicit Backward(Tile& tile)
      : tile_(tile),
        slice_(tile.slice),
        p_(slice_.weight_rounder(tile.columns.size(), slice_.weight_format())),
        ds_(slice_.weight_rounder(tile.columns.size(), score_gradient_format(slice_))),
        sum_(tile.dp.lines.value, tile.across(), tile.columns, slice_.numerics) {
    if (tile.across().groups() == 0) return;
    const auto grid = [&] { return Grid(tile.lines.size(), tile.columns.size()); };
    kept_ = {.variance = grid(), .bias = grid(), .ties = grid()};
  }

  [[gnu::flatten]] Weights recompute_weights(int64_t i, Queries queries) {
    const ExponentError exponent_error(slice_.numerics);
    const DotLine s = tile_.s[i];
    const Pack* dp = tile_.dp.lines.value[i];
    const Rounded p = p_.round([&](int64_t j) {
      fetch(dp + j);
      return recomputed_weight(s[j], queries[j], exponent_error, queries.some_wide);
    });
    return {p, queries, !std::isinf(slice_.fixed_shift)};
  }

  [[gnu::flatten]] void add_line(int64_t i, Weights p) {
    const DotLine dp = tile_.dp[i];
    const Pack* next_scores = tile_.s.lines.value[i + 1];
    const double scale = slice_.scale;
    const bool along_query = tile_.along_query;
    const auto gradient = [&](int64_t j) {
      fetch(next_scores + j);
      return score_gradient(p[j], dp[j], p.queries[j].delta, scale, along_query);
    };
    if (slice_.softcap > 0) {
      ds_.line().fill(tile_.packs(), slice_.numerics.bounds, gradient);
      apply_slope(tile_.slope[i], p, ds_.line());
    }
    const Rounded ds = slice_.softcap > 0 ? ds_.round() : ds_.round(gradient);
    if (scale == 0 || slice_.softcap > 0) measure_unscaled(p, dp);

    const Copies of_s(tile_.s.copies);
    const Copies of_dp(tile_.dp.copies);
    const bool keeps = bool(kept_.ties);
    sum_.add_line(tile_.s.shared[i], [&](int64_t j) {
      const Term term{ds[j], max(max(of_s[j], of_dp[j]), max(p.rounded.ties(j), ds.ties(j)))};
      if (keeps) {
        kept_.variance[i][j] = term.x.variance;
        kept_.bias[i][j] = term.x.bias;
        kept_.ties[i][j] = term.ties;
      }
      return term;
    });
  }

  [[nodiscard]] bool weights_overflow() const { return tile_.s.overflows || p_.overflows(); }

  Sums sum(Partials partials, RoughProduct* also = nullptr) {
    Sums sums = sum_.sum(partials, also);
    sums.overflows |= weights_overflow() || tile_.dp.overflows || ds_.overflows() ||
                      largest_unscaled_ > slice_.weight_format().max ||
                      sum_.overflows(slice_.scale);
    return sums;
  }

  [[nodiscard]] const GradientErrors& errors() const { return kept_; }

 private:
  void apply_slope(Line slope, Weights p, Line ds) const {
    for (int64_t j = 0; j < tile_.packs(); ++j) {
      const Pack weight = p.rounded.before.value[j];
      const Pack far = reach(slope[j]);
      Uncertain x = product(ds[j], slope[j], abs(slope.value[j]) + far);
      x.bias += std::abs(slice_.scale) * weight * reach(p.queries[j].delta) * far;
      ds.set(j, where(weight > 0, x));
    }
  }

  // A scale of 0 or a softcap hides dS from the check of its rounding, and a kernel may round dS
  // first.
  void measure_unscaled(Weights p, DotLine dp) {
    Pack largest{};
    for (int64_t j = 0; j < tile_.packs(); ++j) {
      const Uncertain ds = score_gradient(p[j], dp[j], p.queries[j].delta, 1, false);
      largest = max(largest, abs(ds.value) + reach(ds));
    }
    largest_unscaled_ = std::max(largest_unscaled_, max_of(largest));
  }

  Tile& tile_;
  const Slice& slice_;
  Rounder p_;
  Rounder ds_;
  Summation sum_;
  GradientErrors kept_;  // only for unit vectors
  double largest_unscaled_ = 0;
};

void find_parameter_gradients(const Tile& tile, int64_t i, const Weights& p, QueryTile& result) {
  const Slice& slice = tile.slice;
  const Recalled& query = p.queries[0];
  const Format format = slice.weight_format();
  const Scalar sink = sink_score(slice, slice.queries[tile.lines.begin + i]);
  if (!std::isinf(sink.value)) {
    const Uncertain weight =
        recomputed_weight(spread(sink), query, ExponentError(slice.numerics), true);
    result.dsinks.push_back(first_of(parameter_gradient(weight, {}, query, format)));
  }
  if (!slice.wants_dbias) return;
  const DotLine dp = tile.dp[i];
  const Line dbias = result.dbias[i];
  for (int64_t j = 0; j < tile.packs(); ++j) {
    dbias.set(j, where(p[j].value > 0, parameter_gradient(p[j], dp[j], query, format)));
  }
}

// Within one query, the errors of Δ and of the LSE are single numbers. `shift` is P K, and becomes
// how far one σ of Δ moves dQ.
void add_query_errors(const Tile& tile, Grid& shift, Sums& dq) {
  for (int64_t i = 0; i < shift.rows(); ++i) {
    const QueryState& query = tile.slice.states[tile.lines.begin + i];
    const double sigma = tile.slice.scale * std::sqrt(query.delta.variance);
    const Line line = dq[i];
    for (int64_t c = 0; c < shift.packs(); ++c) {
      shift[i][c] *= sigma;
      line.variance[c] += square(shift[i][c]) + query.lse.variance * square(line.value[c]);
      line.bias[c] += query.common_error() * abs(line.value[c]);
    }
  }
}

// The rows of each head whose windows meet these keys.
std::vector<Range> queries_that_see(const Slice& slice, Range keys) {
  const std::span head(slice.queries.data(), slice.per_head);
  const auto count = [&](auto before) {
    return std::partition_point(head.begin(), head.end(), before) - head.begin();
  };
  const int64_t first = count([&](const Query& query) { return query.end <= keys.begin; });
  const int64_t end =
      std::max(first, count([&](const Query& query) { return query.begin < keys.end; }));
  std::vector<Range> heads;
  for (int64_t start = 0; start < std::ssize(slice.states); start += slice.per_head) {
    heads.push_back({.begin = start + first, .end = start + end});
  }
  return heads;
}

// Adds line `i` of P, after dropout, to dV.
[[gnu::flatten]] void add_weights(const Tile& tile, int64_t i, Weights p, const Dropout& drop,
                                  Summation& dv) {
  const Copies copies(tile.s.copies);
  const Pack* keep = tile.keep ? tile.keep[i] : nullptr;
  dv.add_line(tile.s.shared[i], [&](int64_t j) {
    return Term{keep != nullptr ? drop(p[j], keep[j]) : p[j], max(copies[j], p.rounded.ties(j))};
  });
}

}  // namespace

void query_gradients(Tile& tile, QueryTile& result) {
  const Slice& slice = tile.slice;
  const int64_t count = tile.lines.size();
  if (slice.wants_dbias) result.dbias = Lines(count, tile.columns.size());
  Backward backward(tile);
  RoughProduct mean_key(count, slice.k, tile.columns, Form::value);
  for (int64_t i = 0; i < count; ++i) {
    const QueryState& state = slice.states[tile.lines.begin + i];
    const Recalled query = Recalled::in_every_lane(state);
    const Weights p = backward.recompute_weights(i, {&query, 0, state.wide});
    find_parameter_gradients(tile, i, p, result);
    backward.add_line(i, p);
    if (!slice.numerics.bounds) continue;
    const Pack* weight = p.rounded.before.value;
    const Pack* slope = slice.softcap > 0 ? tile.slope.value[i] : nullptr;
    const auto term = [=](int64_t j) {
      return slope != nullptr ? weight[j] * slope[j] : weight[j];
    };
    Pack total{};
    for (int64_t j = 0, packs = tile.packs(); j < packs; ++j) total += term(j);
    mean_key.add_line(sum_of(total), term);
  }
  result.dq = backward.sum(Partials::none, &mean_key);
  result.dbias_overflows = result.dq.overflows |= result.delta_overflows;
  Grid shift;
  if (slice.numerics.bounds) {
    shift = mean_key.result();
    add_query_errors(tile, shift, result.dq);
  }
  remove_radial_part(result.dq, tile, backward.errors(), shift);
}

KeyTile key_tile(const Slice& slice, Range keys) {
  Tile tile = make_tile(slice, false, keys, queries_that_see(slice, keys));
  std::vector<Recalled> recalled(tile.packs());
  Queries queries{.first = recalled.data(), .stride = 1, .some_wide = false};
  double common = 0;
  for (int64_t column = 0; column < tile.columns.size(); ++column) {
    const QueryState& query = slice.states[tile.columns.rows[column]];
    recalled[column / kLanes].set(int(column % kLanes), query);
    queries.some_wide |= query.wide;
    common = std::max(common, query.common_error());
  }

  Backward backward(tile);
  const Dropout drop(slice);
  Summation dv(tile.s.lines.value, slice.d_o, tile.columns, slice.numerics);  // P in place of S
  for (int64_t i = 0; i < keys.size(); ++i) {
    const Weights p = backward.recompute_weights(i, queries);
    backward.add_line(i, p);
    add_weights(tile, i, p, drop, dv);
  }
  KeyTile result{.dk = backward.sum(Partials::each_range), .dv = dv.sum(Partials::each_range)};
  result.dv.overflows |= backward.weights_overflow() || dv.overflows(1);
  for (Sums* sums : {&result.dk, &result.dv}) {
    each_pack(sums->bias,
              [&](int64_t i, int64_t c) { sums->bias[i][c] += common * abs(sums->value[i][c]); });
  }
  remove_radial_part(result.dk, tile, backward.errors(), {});
  return result;
}

}  // namespace attncheck::softmax

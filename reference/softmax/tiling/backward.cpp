// dS = P (dP − Δ) with a recomputed P; then dQ = c dS K along the queries' lines, and dK = c dSᵀ Q
// and dV = Pᵀ dO along the keys'.
#include "reference/softmax/tiling/operand_step.hpp"

namespace attncheck::softmax {
namespace {

// A QueryState is nothing but numbers of its type.
void set_lane(QueryState<Pack>& queries, int64_t lane, const QueryState<double>& query) {
  const auto numbers = std::bit_cast<std::array<double, sizeof query / sizeof(double)>>(query);
  for (size_t n = 0; n < numbers.size(); ++n)
    reinterpret_cast<Pack*>(&queries)[n][lane] = numbers[n];
}

// The queries of a line's packs.
struct Queries {
  const QueryState<Pack>* first;
  int64_t stride;  // 0 along one query
  bool some_wide;

  const QueryState<Pack>& operator[](int64_t j) const { return first[j * stride]; }
};

// A view of a line of the recomputed P, after its rounding and before dropout.
struct Weights {
  Rounded rounded;
  Queries queries;
  bool may_underflow;

  Packed operator[](int64_t j) const {
    if (!may_underflow) return rounded[j];
    return fixed_shift(rounded[j], underflow_step(kFp32) * queries[j].underflow);
  }
};

// Forms dS · K or dSᵀ · Q, line by line. dS includes the scale and the softcap's derivative, and
// takes the place of dP.
class Backward {
 public:
  explicit Backward(Tile& tile)
      : tile_(tile),
        slice_(tile.slice),
        settings_(slice_.settings),
        p_(slice_.weight_rounder(tile.columns.size(), slice_.weight_format())),
        ds_(slice_.weight_rounder(
            tile.columns.size(),
            score_gradient_format(slice_.weight_format(), settings_.scale, settings_.dropout))),
        sum_(tile.dp.lines.value, tile.across(), tile.columns, slice_.numerics) {
    if (settings_.step == nullptr) return;
    const auto grid = [&] { return Grid(tile.lines.size(), tile.columns.size()); };
    kept_ = {.variance = grid(), .systematic = grid(), .ties = grid()};
  }

  [[gnu::flatten]] Weights recompute_weights(int64_t i, Queries queries) {
    const ExponentError exponent_error(slice_.numerics);
    const DotLine s = tile_.s[i];
    const Rounded p = p_.round([&](int64_t j) {
      return recomputed_weight(s[j], queries[j], exponent_error, queries.some_wide);
    });
    return {p, queries, slice_.has_fixed_shift()};
  }

  [[gnu::flatten]] void add_line(int64_t i, Weights p) {
    const DotLine dp = tile_.dp[i];
    const double scale = settings_.scale;
    const bool along_query = tile_.along_query;
    const Line slope = tile_.slope[i];
    const auto gradient = [&](int64_t j) {
      return score_gradient(p[j], dp[j], p.queries[j].delta, scale, along_query);
    };
    const auto capped = [&](int64_t j) {
      return through_softcap(gradient(j), slope[j], p.rounded.before.value[j], p.queries[j].delta,
                             scale);
    };
    const Rounded ds = settings_.softcap > 0 ? ds_.round(capped) : ds_.round(gradient);
    if (scale == 0 || settings_.softcap > 0) measure_unscaled(p, dp);

    const Pack* of_s = tile_.s.copies[0];
    const Pack* of_dp = tile_.dp.copies[0];
    const bool keeps = bool(kept_.ties);
    sum_.set_line(i, tile_.s.shared[i], [&](int64_t j) {
      const Term term{ds[j], max(max(of_s[j], of_dp[j]), max(p.rounded.ties(j), ds.ties(j)))};
      if (keeps) {
        kept_.variance[i][j] = term.x.variance;
        kept_.systematic[i][j] = term.x.systematic;
        kept_.ties[i][j] = term.ties;
      }
      return term;
    });
  }

  [[nodiscard]] bool weights_overflow() const { return tile_.s.overflows || p_.overflows(); }

  [[nodiscard]] Sums sum(Partials partials) const {
    Sums sums = sum_.sum(partials);
    sums.overflows |= weights_overflow() || tile_.dp.overflows || ds_.overflows() ||
                      largest_unscaled_ > slice_.weight_format().max ||
                      sum_.overflows(settings_.scale);
    return sums;
  }

  void take_back(Sums& g, const Grid& shift) const {
    if (settings_.step != nullptr) settings_.step->take_back(g, tile_, kept_, shift);
  }

 private:
  // A scale of 0 or a softcap hides dS from the check of its rounding, and a kernel may round dS
  // first.
  void measure_unscaled(Weights p, DotLine dp) {
    Pack largest{};
    for (int64_t j = 0; j < tile_.packs(); ++j) {
      largest = max(largest, size_of(score_gradient(p[j], dp[j], p.queries[j].delta, 1, false)));
    }
    largest_unscaled_ = std::max(largest_unscaled_, max_of(largest));
  }

  Tile& tile_;
  const Slice& slice_;
  const Settings& settings_;
  Rounder p_;
  Rounder ds_;
  Summation sum_;
  ScoreGradients kept_;  // only for an OperandStep
  double largest_unscaled_ = 0;
};

void find_parameter_gradients(Tile& tile, int64_t i, const Weights& p, QueryTile& result) {
  const Slice& slice = tile.slice;
  const Format format = slice.weight_format();
  const Scalar sink = slice.sink_score(tile.lines.begin + i);
  if (!std::isinf(sink.value)) {
    const QueryState<double>& query = slice.states[tile.lines.begin + i];
    const Scalar weight = recomputed_weight(sink, query, ExponentError(slice.numerics), true);
    result.dsinks.push_back(parameter_gradient(weight, {}, query, format));
  }
  if (!slice.wants_dbias) return;
  result.dbias[i].fill(tile.packs(), true, [&, dp = tile.dp[i]](int64_t j) {
    return where(p[j].value > 0, parameter_gradient(p[j], dp[j], p.queries[0], format));
  });
}

// Adds line `i` of P, after dropout, to dV.
[[gnu::flatten]] void add_weights(const Tile& tile, int64_t i, Weights p, Summation& dv) {
  const Pack* copies = tile.s.copies[0];
  const Pack* keep = tile.keep ? tile.keep[i] : nullptr;
  dv.set_line(i, tile.s.shared[i], [&](int64_t j) {
    return Term{keep != nullptr ? tile.drop(p[j], keep[j]) : p[j],
                max(copies[j], p.rounded.ties(j))};
  });
}

}  // namespace

void query_gradients(Tile& tile, QueryTile& result) {
  const Slice& slice = tile.slice;
  const int64_t count = tile.lines.size();
  const QueryState<double>* states = &slice.states[tile.lines.begin];
  if (slice.wants_dbias) result.dbias = Lines(count, tile.columns.size());
  Backward backward(tile);
  RoughProduct mean_key(count, slice.k, tile.columns, Form::value);
  Grid weights(1, tile.columns.size());
  for (int64_t i = 0; i < count; ++i) {
    QueryState<Pack> query;
    for (int lane = 0; lane < kLanes; ++lane) set_lane(query, lane, states[i]);
    const Weights p = backward.recompute_weights(i, {&query, 0, states[i].wide != 0});
    find_parameter_gradients(tile, i, p, result);
    backward.add_line(i, p);
    if (!slice.numerics.bounds) continue;
    std::copy_n(p.rounded.before.value, tile.packs(), weights[0]);
    if (slice.settings.softcap > 0) weights.row(0) *= tile.slope.value.row(i);
    mean_key.set_line(i, weights[0], weights.row(0).sum());
  }
  result.dq = backward.sum(Partials::none);
  result.dbias_overflows = result.dq.overflows |= result.delta_overflows;
  Grid shift;
  if (slice.numerics.bounds) {
    shift = mean_key.result();
    for (int64_t i = 0; i < count; ++i)
      shift.row(i) *= delta_shift(states[i], slice.settings.scale);
    result.dq.update([&](int64_t i, int64_t c, Packed dq) {
      return query_gradient(dq, shift[i][c], states[i]);
    });
  }
  backward.take_back(result.dq, shift);
}

KeyTile key_tile(const Slice& slice, Range keys) {
  Tile tile = make_tile(slice, false, keys, queries_that_see(slice, keys));
  std::vector<QueryState<Pack>> states(tile.packs());
  Queries queries{.first = states.data(), .stride = 1, .some_wide = false};
  double common = 0;
  for (int64_t column = 0; column < tile.columns.size(); ++column) {
    const QueryState<double>& query = slice.states[tile.columns.rows[column]];
    set_lane(states[column / kLanes], column % kLanes, query);
    queries.some_wide |= query.wide != 0;
    common = std::max(common, query.common_error());
  }

  Backward backward(tile);
  Summation dv(tile.s.lines.value, slice.d_o, tile.columns, slice.numerics);  // P in place of S
  for (int64_t i = 0; i < keys.size(); ++i) {
    const Weights p = backward.recompute_weights(i, queries);
    backward.add_line(i, p);
    add_weights(tile, i, p, dv);
  }
  KeyTile result{.dk = backward.sum(Partials::each_range), .dv = dv.sum(Partials::each_range)};
  result.dv.overflows |= backward.weights_overflow() || dv.overflows(1);
  if (slice.numerics.bounds) {
    for (Sums* sums : {&result.dk, &result.dv}) {
      sums->update([common](int64_t, int64_t, Packed sum) { return key_gradient(sum, common); });
    }
  }
  backward.take_back(result.dk, {});
  return result;
}

}  // namespace attncheck::softmax

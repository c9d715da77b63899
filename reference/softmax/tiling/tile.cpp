// From products to the scores that enter the softmax: softcap, ALiBi, biases and masks.
#include "reference/softmax/tiling/tile.hpp"

#include "reference/softmax/tiling/operand_step.hpp"

namespace attncheck::softmax {
namespace {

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

[[gnu::flatten]] void cap(Tile& tile) {
  tile.slope = Lines(tile.lines.size(), tile.columns.size());
  tile.s.spell_out().update([&tile, c = tile.slice.settings.softcap,
                             numerics = tile.slice.numerics](int64_t i, int64_t j, Packed s) {
    const auto [score, slope] = softcap(s, c, numerics);
    tile.slope[i].set(j, slope);
    return score;
  });
}

// ALiBi and the bias.
void add_biases(Tile& tile) {
  const Numerics numerics = tile.slice.numerics;
  each_query(tile, [&](const Query& query, Range keys, auto at) {
    if (query.slope == 0 && query.bias == nullptr) return;
    Lines& scores = tile.s.spell_out();
    const Range window = window_within(query, keys);
    for (int64_t key = window.begin; key < window.end; ++key) {
      const auto [i, column] = at(key);
      Scalar s = scores.at(i, column);
      if (query.slope != 0) s = alibi(s, query.slope, query.position, key, numerics);
      if (query.bias != nullptr) s = bias(s, query.bias[key], tile.slice.bias_variance, numerics);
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
    std::fill(s.row(i).data() + s.columns(), s.row(i).data() + s.packs() * kLanes, -kInfinity);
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

Tile make_tile(const Slice& slice, bool along_query, Range lines, std::vector<Range> columns) {
  const Settings& settings = slice.settings;
  Tile tile{.slice = slice,
            .along_query = along_query,
            .lines = lines,
            .columns = Columns(std::move(columns)),
            .drop = slice.dropout()};
  tile.s =
      dot_products(tile.down(), lines, tile.across(), tile.columns, settings.scale, slice.numerics);
  if (settings.step != nullptr && slice.numerics.bounds) settings.step->add_score_errors(tile);
  if (settings.softcap > 0) cap(tile);
  add_biases(tile);
  hide(tile);
  if (settings.dropout > 0) tile.keep = gather_keep(tile);
  if (!slice.d_o.value) return tile;

  tile.dp = dot_products(along_query ? slice.d_o : slice.v, lines,
                         along_query ? slice.v : slice.d_o, tile.columns, 1, slice.numerics);
  if (tile.keep) {
    tile.dp.spell_out().update(
        [&](int64_t i, int64_t j, Packed dp) { return tile.drop(dp, tile.keep[i][j]); });
  }
  return tile;
}

}  // namespace attncheck::softmax

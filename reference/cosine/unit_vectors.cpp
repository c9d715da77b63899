// The errors of unit vectors: in their lengths, and in gradients that must be tangent to them.
#include "reference/cosine/unit_vectors.hpp"

#include <cfloat>
#include <span>

#include "reference/cosine/bounds.hpp"

namespace attncheck::cosine {
namespace {

// One line with a group's entry of each column.
Grid gather_group(const Grid& lengths, int64_t group, const Columns& columns) {
  return columns.gather([&](int64_t row) { return lengths.row(row)[group]; });
}

// The elements of a group that have one significand.
struct Class {
  uint64_t significand = 0;
  int members = 0;
  double share = 0;
};

// `classes` is an empty hash table with room to spare, and is left so.
Shares shares_of_classes(std::span<const double> unit, std::vector<Class>& classes) {
  constexpr uint64_t kScatter = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  const size_t last = classes.size() - 1;
  for (const double y : unit) {
    const uint64_t significand = bits_of(y) << 12;
    size_t slot = significand * kScatter >> std::countl_zero(last);
    while (classes[slot].members > 0 && classes[slot].significand != significand) {
      slot = (slot + 1) & last;
    }
    classes[slot] = {significand, classes[slot].members + int(y != 0), classes[slot].share + y * y};
  }
  Shares shares;
  for (Class& one : classes) {
    shares.add_class(one.members, one.share);
    one = {};
  }
  return shares;
}

// No relative error that is common to row i of g has a larger variance than this.
double common_variance(const Grid& g, const Grid& variance, int64_t i) {
  Pack least = splat<Pack>(DBL_MAX);
  for (int64_t c = 0; c < g.packs(); ++c) {
    const Pack squared = square(g[i][c]);
    least = min(least, squared > 0 ? variance[i][c] / squared : DBL_MAX);
  }
  return min_of(least);
}

}  // namespace

double UnitVectors::element_variance() const { return unit_variance(width_, numerics_); }

Lines UnitVectors::shared_errors(const InputMatrix& unit) const {
  Lines lengths(unit.value.rows(), unit.value.columns() / width_);
  std::vector<Class> classes(std::bit_ceil(size_t(3 * width_)));
  for (int64_t row = 0; row < unit.value.rows(); ++row) {
    for (int64_t group = 0; group < lengths.value.columns(); ++group) {
      const Shares shares =
          shares_of_classes({unit.value.row(row).data() + group * width_, size_t(width_)}, classes);
      lengths.set(row, group, length_error(shares, width_, unit.cast_variance, numerics_));
    }
  }
  return lengths;
}

void UnitVectors::add_score_errors(Tile& tile) const {
  const InputMatrix& a = tile.down();
  const InputMatrix& b = tile.across();
  for (int64_t group = 0; group < a.value.columns() / width_; ++group) {
    const Grid part = times_transposed(a.value, tile.lines, b.value, tile.columns,
                                       channels_of(group), tile.slice.settings.scale);
    const Grid variance = gather_group(b.shared_errors.variance, group, tile.columns);
    const Grid systematic = gather_group(b.shared_errors.systematic, group, tile.columns);
    tile.s.spell_out().update([&](int64_t i, int64_t j, Packed s) {
      return stretched_score(s, part[i][j], a.shared_errors.at(tile.lines.begin + i, group),
                             {.variance = variance[0][j], .systematic = systematic[0][j]});
    });
  }
}

void UnitVectors::take_back(Sums& g, const Tile& tile, const ScoreGradients& errors,
                            const Grid& shift) const {
  const InputMatrix& units = tile.down();
  const InputMatrix& partners = tile.across();
  if (!g.variance)
    g.variance = g.systematic = Grid::zeros(g.value.rows(), g.value.columns());  // values alone
  const Grid& ds = tile.dp.lines.value;
  const auto times_partners = [&](const Grid& x, Range channels, Form::Kind kind) {
    return times(x, partners.value, tile.columns, channels, {.kind = kind});
  };
  // An error of a term of dS lies along its partner. The rest of g's error has other causes.
  const Grid noise = grid_like(
      ds, [&](int64_t i, int64_t j) { return errors.variance[i][j] * errors.ties[i][j]; });
  Grid rest_variance = times_partners(noise, units.channels(), Form::squared_size);
  Grid rest_systematic = times_partners(errors.systematic, units.channels(), Form::size);
  each_pack(g.value, [&](int64_t i, int64_t c) {
    rest_variance[i][c] = max(g.variance[i][c] - rest_variance[i][c], 0);
    rest_systematic[i][c] = max(g.systematic[i][c] - rest_systematic[i][c], 0);
  });
  std::vector<double> common(ds.rows());
  for (int64_t i = 0; i < ds.rows(); ++i) common[i] = common_variance(g.value, rest_variance, i);

  for (int64_t group = 0; group < units.value.columns() / width_; ++group) {
    const Range channels = channels_of(group);
    const Grid cosines =
        times_transposed(units.value, tile.lines, partners.value, tile.columns, channels);
    const Grid cross = times_partners(
        grid_like(ds, [&](int64_t i, int64_t j) { return noise[i][j] * cosines[i][j]; }), channels,
        Form::value);
    const Grid stretch = gather_group(partners.shared_errors.systematic, group, tile.columns);
    const Grid stretched = times_partners(
        grid_like(ds, [&](int64_t i, int64_t j) { return abs(ds[i][j]) * stretch[0][j]; }),
        channels, Form::size);
    for (int64_t i = 0; i < ds.rows(); ++i) {
      RadialErrors<Pack> sums;
      for (int64_t j = 0; j < ds.packs(); ++j) {
        sums.add_partner({ds[i][j], errors.variance[i][j], errors.systematic[i][j]},
                         errors.ties[i][j], cosines[i][j], partners.cast_variance, stretch[0][j]);
      }
      RadialErrors<double> radial{sum_of(sums.of_terms), sum_of(sums.of_rest),
                                  sum_of(sums.systematic)};
      const auto y = units.value.row(tile.lines.begin + i);
      const auto along_y = [&](const Grid& x) {
        return (y * x.row(i)).segment(channels.begin, width_).sum();
      };
      const double along = along_y(g.value);
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        radial.add_channel(y[c], rest_variance.row(i)[c], rest_systematic.row(i)[c]);
      }
      radial.add_row(along, common[i], shift ? along_y(shift) : 0);

      Projection projection(along, radial, width_, numerics_);
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        double& variance = g.variance.row(i)[c];
        variance =
            tangent_variance(variance, rest_variance.row(i)[c], cross.row(i)[c], y[c], radial);
        g.systematic.row(i)[c] += stretched.row(i)[c];
        projection.measure(g.at(i, c), y[c]);
      }
      for (int64_t c = channels.begin; c < channels.end; ++c)
        g.set(i, c, projection(g.at(i, c), y[c]));
      g.overflows |= projection.overflows();
    }
  }
}

}  // namespace attncheck::cosine

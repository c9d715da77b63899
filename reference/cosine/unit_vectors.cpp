// The errors of unit vectors: in their lengths, and in gradients that must be tangent to them.
#include "reference/cosine/unit_vectors.hpp"

#include <cfloat>
#include <numeric>
#include <span>

namespace attncheck::softmax {
namespace {

// Up to this many elements of a group have one significand by chance.
constexpr int kChanceClass = 5;

// A fused kernel rounds the unit vector to the working format, and an unfused one the norm too.
double roundings(const Numerics& numerics) { return int(numerics.weights) + int(numerics.scores); }

// Of the sum of squares, the root and the quotient in fp32.
double fp32_error(int64_t width) { return (double(width) / 2 + 4) * kU; }

Range channels_of(const InputMatrix& unit, int64_t group) {
  const int64_t width = unit.value.columns() / unit.groups();
  return {group * width, (group + 1) * width};
}

// One line with a group's entry of each column.
Grid gather_group(const Grid& lengths, int64_t group, const Columns& columns) {
  Grid line = Grid::zeros(1, columns.size());
  std::ranges::transform(columns.rows, line.row(0),
                         [&](int64_t row) { return lengths.row(row)[group]; });
  return line;
}

// Elements with one significand round alike. A class of them has a share of the squared length.
struct Class {
  uint64_t significand = 0;
  int members = 0;
  double share = 0;
};

struct Shares {
  double crowded = 0;    // Σ share
  double by_chance = 0;  // Σ share²
};

// `classes` is an empty hash table with room to spare, and is left so.
Shares shares_of_classes(std::span<const double> unit, std::vector<Class>& classes) {
  constexpr uint64_t kScatter = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  const size_t last = classes.size() - 1;
  for (const double y : unit) {
    const uint64_t significand = std::bit_cast<uint64_t>(y) << 12;
    size_t slot = significand * kScatter >> std::countl_zero(last);
    while (classes[slot].members > 0 && classes[slot].significand != significand) {
      slot = (slot + 1) & last;
    }
    classes[slot] = {significand, classes[slot].members + int(y != 0), classes[slot].share + y * y};
  }
  Shares shares;
  for (Class& one : classes) {
    // The variance of single elements covers a class of one.
    if (one.members > kChanceClass) {
      shares.crowded += one.share;
    } else if (one.members > 1) {
      shares.by_chance += square(one.share);
    }
    one = {};
  }
  return shares;
}

// One row of g, and of what belongs to it.
struct Row {
  const double* y;
  double* value;
  double* variance;
  double* bias;
};

// Finishes one group of one row, whose variance is already that of the tangent part. `radial` is
// y·g. Adds the roundings of forming g − y (y·g), and returns whether that can overflow.
bool project(const Row& g, Range channels, const Scalar& radial, const Numerics& numerics) {
  const Format& unit = roundings(numerics) > 0 ? numerics.work : kFp32;
  const Format& stored = numerics.partials || numerics.scores ? numerics.work : kFp32;
  const double steps = numerics.scores ? 4 : 1;
  const double underflow = underflow_step(stored);
  const double in_fp32 = fp32_error(channels.size());
  const double radial_reach = reach(radial);
  double largest = 0, terms = 0, energy = 0, sizes = 0;
  for (int64_t c = channels.begin; c < channels.end; ++c) {
    const double size = std::abs(g.y[c]);
    const double most =
        std::abs(g.value[c]) + g.bias[c] + kReach * std::sqrt(g.variance[c]) + size * radial_reach;
    largest = std::max(largest, most);
    terms += size * most;
    energy += square(g.y[c] * g.value[c]);
    sizes += size;
  }
  const double of_stored = steps * variance_of(stored);
  const double along_y = of_stored * radial.variance + 2 * steps * variance_of(unit) * energy;
  const double of_unit = 2 * steps * unit.u() * (std::abs(radial.value) + radial_reach);
  const double least = unit.min_normal;
  for (int64_t c = channels.begin; c < channels.end; ++c) {
    const double size = std::abs(g.y[c]);
    g.variance[c] += of_stored * square(g.value[c]) + along_y * square(size);
    g.bias[c] += underflow + in_fp32 * std::abs(g.value[c]) + of_unit * std::max(size, least) +
                 size * (radial.bias + 5 * in_fp32 * terms + underflow * sizes);
    g.value[c] -= g.y[c] * radial.value;
  }
  return largest + terms > stored.max;
}

}  // namespace

double normalising_variance(int64_t width, const Numerics& numerics) {
  return square(fp32_error(width) / 2) / 3 + roundings(numerics) * variance_of(numerics.work);
}

Lengths length_errors(const InputMatrix& unit, int64_t width, const Numerics& numerics) {
  if (width == 0) return {};
  const int64_t groups = unit.value.columns() / width;
  Lengths lengths{.variance = Grid(unit.value.rows(), groups),
                  .bias = Grid(unit.value.rows(), groups)};
  const double norm_variance = numerics.scores ? variance_of(numerics.work) : 0;
  std::vector<Class> classes(std::bit_ceil(size_t(3 * width)));
  for (int64_t row = 0; row < unit.value.rows(); ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      const Shares shares =
          shares_of_classes({unit.value.row(row) + group * width, size_t(width)}, classes);
      lengths.variance.row(row)[group] = norm_variance + unit.cast_variance * shares.by_chance;
      lengths.bias.row(row)[group] =
          fp32_error(width) + std::sqrt(3 * unit.cast_variance) * shares.crowded;
    }
  }
  return lengths;
}

void add_length_errors(Tile& tile) {
  const InputMatrix& a = tile.down();
  const InputMatrix& b = tile.across();
  for (int64_t group = 0; group < a.groups() && tile.slice.numerics.bounds; ++group) {
    const Grid part = times_transposed(a.value, tile.lines, b.value, tile.columns,
                                       channels_of(a, group), tile.slice.scale);
    const Grid b_variance = gather_group(b.lengths.variance, group, tile.columns);
    const Grid b_bias = gather_group(b.lengths.bias, group, tile.columns);
    tile.s.update([&](int64_t i, int64_t j, Uncertain s) {
      const int64_t row = tile.lines.begin + i;
      s.variance += square(part[i][j]) * (a.lengths.variance.row(row)[group] + b_variance[0][j]);
      s.bias += abs(part[i][j]) * (a.lengths.bias.row(row)[group] + b_bias[0][j]);
      return s;
    });
  }
}

void remove_radial_part(Sums& g, const Tile& tile, const GradientErrors& errors,
                        const Grid& shift) {
  const InputMatrix& units = tile.down();
  const InputMatrix& partners = tile.across();
  if (units.groups() == 0) return;
  if (!g.variance) {  // values alone
    g.variance = Grid::zeros(g.value.rows(), g.value.columns());
    g.bias = Grid::zeros(g.value.rows(), g.value.columns());
  }
  const Grid& ds = tile.dp.lines.value;
  const auto times_partners = [&](const Grid& x, Range channels, Form::Kind kind) {
    return times(x, partners.value, tile.columns, channels, {.kind = kind});
  };
  // An error of a term of dS lies along its partner. The rest of g's error has other causes.
  const Grid noise = grid_like(
      ds, [&](int64_t i, int64_t j) { return errors.variance[i][j] * errors.ties[i][j]; });
  Grid other_variance = times_partners(noise, units.channels(), Form::squared_size);
  Grid other_bias = times_partners(errors.bias, units.channels(), Form::size);
  // No relative error that is common to a row has a larger variance than this.
  std::vector<double> common(ds.rows());
  for (int64_t i = 0; i < ds.rows(); ++i) {
    Pack least = splat(DBL_MAX);
    for (int64_t c = 0; c < g.value.packs(); ++c) {
      other_variance[i][c] = max(g.variance[i][c] - other_variance[i][c], 0);
      other_bias[i][c] = max(g.bias[i][c] - other_bias[i][c], 0);
      const Pack squared = square(g.value[i][c]);
      least = min(least, squared > 0 ? other_variance[i][c] / squared : DBL_MAX);
    }
    common[i] = -max_of(-least);
  }

  for (int64_t group = 0; group < units.groups(); ++group) {
    const Range channels = channels_of(units, group);
    const Grid cosines =
        times_transposed(units.value, tile.lines, partners.value, tile.columns, channels);
    const Grid cross = times_partners(
        grid_like(ds, [&](int64_t i, int64_t j) { return noise[i][j] * cosines[i][j]; }), channels,
        Form::value);
    const Grid stretch = gather_group(partners.lengths.bias, group, tile.columns);
    const Grid stretched =
        grid_like(ds, [&](int64_t i, int64_t j) { return abs(ds[i][j]) * stretch[0][j]; });
    const Grid stretched_sum = times_partners(stretched, channels, Form::size);
    for (int64_t i = 0; i < ds.rows(); ++i) {
      Pack terms{}, casts{}, biases{};
      for (int64_t j = 0; j < ds.packs(); ++j) {
        terms += noise[i][j] * square(cosines[i][j]);
        casts += square(ds[i][j] * cosines[i][j]) * errors.ties[i][j];
        biases += (errors.bias[i][j] + stretched[i][j]) * abs(cosines[i][j]);
      }
      const Row row{units.value.row(tile.lines.begin + i), g.value.row(i), g.variance.row(i),
                    g.bias.row(i)};
      const double* y = row.y;
      const double* rest = other_variance.row(i);
      const double of_terms = sum_of(terms);
      double of_rest = partners.cast_variance * sum_of(casts);
      double bias = sum_of(biases);
      const auto along_y = [&](const double* x) {
        return std::inner_product(y + channels.begin, y + channels.end, x + channels.begin, 0.0);
      };
      const double along = along_y(row.value);
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        of_rest += square(y[c]) * rest[c];
        bias += std::abs(y[c]) * other_bias.row(i)[c];
      }
      of_rest += common[i] * square(along) + (shift ? square(along_y(shift.row(i))) : 0);
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        // Σ noise (b − y cos)², multiplied out.
        const double tangent =
            row.variance[c] - rest[c] - 2 * y[c] * cross.row(i)[c] + square(y[c]) * of_terms;
        row.variance[c] = std::max(tangent, 0.0) +
                          square(std::sqrt(rest[c]) + std::abs(y[c]) * std::sqrt(of_rest));
        row.bias[c] += stretched_sum.row(i)[c];
      }
      g.overflows |= project(row, channels, {along, of_terms + of_rest, bias}, tile.slice.numerics);
    }
  }
}

}  // namespace attncheck::softmax

// The errors of unit vectors: in their lengths, and in gradients that must be tangent to them.
#include "reference/cosine/unit_vectors.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace attncheck {
namespace {

constexpr double kU = kFp32.u();
// Up to this many elements of a group have one significand by chance.
constexpr size_t kChanceClass = 5;

// A fused kernel rounds the unit vector to the working format, and an unfused one the norm too.
double roundings(const Numerics& numerics) { return int(numerics.weights) + int(numerics.scores); }

// Of the sum of squares, the root and the quotient in fp32.
double fp32_error(int64_t width) { return (double(width) / 2 + 4) * kU; }

Matrix gather(const Matrix& all, const std::vector<Range>& ranges) {
  int64_t count = 0;
  for (const Range& range : ranges) count += range.size();
  Matrix rows(count, all.cols());
  count = 0;
  for (const Range& range : ranges) {
    rows.middleRows(count, range.size()) = all.middleRows(range.begin, range.size());
    count += range.size();
  }
  return rows;
}

struct Shares {
  double crowded = 0;    // Σ share
  double by_chance = 0;  // Σ share²
};

// Elements with one significand round alike. A class of them has a share of the squared length.
Shares shares_of_classes(const Vector& unit) {
  std::vector<std::pair<double, double>> elements;
  elements.reserve(unit.size());
  for (const double y : unit) {
    int exponent = 0;
    elements.emplace_back(std::frexp(std::abs(y), &exponent), y * y);
  }
  std::ranges::sort(elements);
  Shares shares;
  for (size_t first = 0, end = 0; first < elements.size(); first = end) {
    double share = 0;
    while (end < elements.size() && elements[end].first == elements[first].first) {
      share += elements[end++].second;
    }
    if (end - first == 1) continue;  // the variance of single elements covers it
    shares.crowded += end - first > kChanceClass ? share : 0;
    shares.by_chance += end - first > kChanceClass ? 0 : square(share);
  }
  return shares;
}

// The error of y·g.
struct Radial {
  double variance;
  double bias;
};

// Finishes one group of one row, from `column` on, whose variance is already that of the tangent
// part. Adds the roundings of forming g − y (y·g).
void project(Sums& sums, int64_t row, int64_t column, const Vector& y, const Radial& radial,
             const Numerics& numerics) {
  auto g = sums.value.row(row).segment(column, y.size()).transpose();
  auto variance = sums.variance.row(row).segment(column, y.size()).transpose();
  auto bias = sums.bias.row(row).segment(column, y.size()).transpose();
  const Format& unit = roundings(numerics) > 0 ? numerics.work : kFp32;
  const Format& stored = numerics.partials || numerics.scores ? numerics.work : kFp32;
  const double steps = numerics.scores ? 4 : 1;
  const double underflow = std::max(stored.u() * stored.min_normal, kFp32.min_normal);
  const Vector size = y.abs();
  const double along = (y * g).sum();
  const double radial_reach = radial.bias + kReach * std::sqrt(radial.variance);
  const Vector most = g.abs() + bias + kReach * variance.sqrt() + size * radial_reach;
  const double terms = (size * most).sum();
  sums.overflows |= most.maxCoeff() + terms > stored.max;

  variance += steps * (variance_of(stored) * (g.square() + y.square() * radial.variance) +
                       2 * variance_of(unit) * y.square() * (y * g).square().sum());
  const Vector subnormal = size.max(unit.min_normal);
  bias += underflow + fp32_error(y.size()) * g.abs() +
          2 * steps * unit.u() * subnormal * (std::abs(along) + radial_reach) +
          size * (radial.bias + 5 * fp32_error(y.size()) * terms + underflow * size.sum());
  g -= y * along;
}

}  // namespace

double normalising_variance(int64_t width, const Numerics& numerics) {
  return square(fp32_error(width) / 2) / 3 + roundings(numerics) * variance_of(numerics.work);
}

Lengths length_errors(const Factor& unit, int64_t width, const Numerics& numerics) {
  if (width == 0) return {};
  const Matrix none = Matrix::Zero(unit.value.rows(), unit.value.cols() / width);
  Lengths lengths{.variance = none, .bias = none};
  const double norm_variance = numerics.scores ? variance_of(numerics.work) : 0;
  for (int64_t row = 0; row < none.rows(); ++row) {
    for (int64_t group = 0; group < none.cols(); ++group) {
      const Shares shares = shares_of_classes(unit.value.row(row).segment(group * width, width));
      lengths.variance(row, group) = norm_variance + unit.cast_variance * shares.by_chance;
      lengths.bias(row, group) =
          fp32_error(width) + std::sqrt(3 * unit.cast_variance) * shares.crowded;
    }
  }
  return lengths;
}

void add_length_errors(Lines& s, const UnitRows& lines, const UnitRows& others, double scale) {
  const int64_t groups = lines.lengths.bias.cols();
  if (groups == 0) return;
  const int64_t width = lines.factor.value.cols() / groups;
  const Matrix a = scale * gather(lines.factor.value, lines.ranges);
  const Matrix b = gather(others.factor.value, others.ranges);
  const Matrix a_variance = gather(lines.lengths.variance, lines.ranges);
  const Matrix b_variance = gather(others.lengths.variance, others.ranges).transpose();
  const Matrix a_bias = gather(lines.lengths.bias, lines.ranges);
  const Matrix b_bias = gather(others.lengths.bias, others.ranges).transpose();
  for (int64_t group = 0; group < groups; ++group) {
    const Matrix part = a.middleCols(group * width, width).matrix() *
                        b.middleCols(group * width, width).matrix().transpose();
    for (int64_t i = 0; i < a.rows(); ++i) {
      s.variance.row(i) += part.row(i).square() * (a_variance(i, group) + b_variance.row(group));
      s.bias.row(i) += part.row(i).abs() * (a_bias(i, group) + b_bias.row(group));
    }
  }
}

void remove_radial_part(Sums& g, const Lines& ds, const UnitRows& lines, const UnitRows& others,
                        const Matrix& shift, const Numerics& numerics) {
  const int64_t groups = lines.lengths.bias.cols();
  if (groups == 0) return;
  const int64_t width = lines.factor.value.cols() / groups;
  const Matrix units = gather(lines.factor.value, lines.ranges);
  const Matrix partners = gather(others.factor.value, others.ranges);
  const Matrix stretch = gather(others.lengths.bias, others.ranges).transpose();
  // An error of a term of ds lies along its partner. The rest of g's error has other causes.
  const Matrix noise = ds.variance * ds.ties;
  const Matrix other_variance =
      (g.variance - (noise.matrix() * partners.square().matrix()).array()).max(0);
  const Matrix other_bias = (g.bias - (ds.bias.matrix() * partners.abs().matrix()).array()).max(0);
  const Matrix cast_noise = others.factor.cast_variance * ds.value.square() * ds.ties;
  // No relative error that is common to a row has a larger variance than this.
  const Matrix ratios = (other_variance / g.value.square()).min(DBL_MAX);
  const Vector common = (g.value.square() > 0).select(ratios, DBL_MAX).rowwise().minCoeff();

  for (int64_t group = 0; group < groups; ++group) {
    const int64_t column = group * width;
    const auto of_group = [&](const Matrix& all) { return all.middleCols(column, width); };
    const Matrix b = of_group(partners);
    const Matrix cosines = of_group(units).matrix() * b.matrix().transpose();
    const Matrix cross = (noise * cosines).matrix() * b.matrix();
    const Matrix stretched = ds.value.abs().rowwise() * stretch.row(group);
    g.bias.middleCols(column, width).matrix() += stretched.matrix() * b.abs().matrix();
    for (int64_t i = 0; i < units.rows(); ++i) {
      const auto part = [&](const Matrix& all) { return Vector(of_group(all).row(i)); };
      const Vector y = part(units);
      const Vector rest = part(other_variance);
      const double of_terms = (noise.row(i) * cosines.row(i).square()).sum();
      const double of_rest = (cast_noise.row(i) * cosines.row(i).square()).sum() +
                             (y.square() * rest).sum() +
                             common[i] * square((y * part(g.value)).sum()) +
                             (shift.size() > 0 ? square((y * part(shift)).sum()) : 0);
      // Σ noise (b − y cos)², multiplied out.
      const Vector tangent =
          part(g.variance) - rest - 2 * y * cross.row(i).transpose() + y.square() * of_terms;
      g.variance.row(i).segment(column, width) =
          tangent.max(0) + (rest.sqrt() + y.abs() * std::sqrt(of_rest)).square();
      const double bias = ((ds.bias.row(i) + stretched.row(i)) * cosines.row(i).abs()).sum() +
                          (y.abs() * part(other_bias)).sum();
      project(g, i, column, y, {.variance = of_terms + of_rest, .bias = bias}, numerics);
    }
  }
}

}  // namespace attncheck

// What the error model needs to know of an input.
#include "reference/softmax/tiling/input_matrix.hpp"

#include <bit>
#include <string_view>
#include <unordered_map>

namespace attncheck::softmax {
namespace {

std::vector<double> count_copies(const Grid& x) {
  std::unordered_map<std::string_view, double> counts(x.rows());
  std::vector<const double*> count_of(x.rows());
  for (int64_t i = 0; i < x.rows(); ++i) {
    count_of[i] = &++counts[{reinterpret_cast<const char*>(x[i]), x.columns() * sizeof(double)}];
  }
  std::vector<double> copies(x.rows());
  std::ranges::transform(count_of, copies.begin(), [](const double* count) { return *count; });
  return copies;
}

double share_of_alike_neighbours(const Grid& x) {
  constexpr uint64_t kDigits = (uint64_t{1} << 52) - 1;
  const auto digits = [](double value) { return std::bit_cast<uint64_t>(value) & kDigits; };
  int64_t pairs = 0;
  int64_t alike = 0;
  for (int64_t i = 0; i < x.rows(); ++i) {
    const auto row = x.row(i);
    for (int64_t c = 1; c < x.columns(); ++c) {
      if (row[c - 1] == 0 || row[c] == 0) continue;
      ++pairs;
      alike += digits(row[c - 1]) == digits(row[c]);
    }
  }
  return double(alike) / double(std::max<int64_t>(pairs, 1));
}

void measure(InputMatrix& factor) {
  const Grid& x = factor.value;
  const Form form = factor.form(Form::size);
  Pack largest{};
  Pack smallest = splat<Pack>(kInfinity);
  Pack filled{};
  factor.norm2.resize(x.rows());
  for (int64_t i = 0; i < x.rows(); ++i) {
    Pack norm2{};
    for (int64_t c = 0; c < x.packs(); ++c) {
      const Pack size = form(x[i][c]);
      norm2 += square(size);
      largest = max(largest, size);
      smallest = min(smallest, size > 0 ? abs(x[i][c]) : kInfinity);
      filled += size > 0 ? 1.0 : 0.0;
    }
    factor.norm2[i] = sum_of(norm2);
  }
  factor.largest = max_of(largest);
  factor.smallest = min_of(smallest);
  factor.has_zeros = sum_of(filled) < double(x.rows() * x.columns());
}

}  // namespace

void describe(InputMatrix& factor, const Format& own, const Numerics& numerics, bool rescaled,
              double computed) {
  const Format& work = numerics.work;
  const bool cast = numerics.cast_operands && (own.digits > work.digits || own.max > work.max);
  const int roundings = int(cast) + int(rescaled && numerics.scaled_query);
  const Format& key = info(numerics.key).format;
  const bool to_key =
      rescaled && numerics.cast_query && (own.digits > key.digits || own.max > key.max);
  const bool inexact = roundings > 0 || computed > 0 || to_key;
  factor.floor = inexact ? work.min_normal : 0;
  factor.cast_variance = roundings * variance_of(work) + computed + (to_key ? variance_of(key) : 0);
  factor.rescaled = rescaled && numerics.scaled_query;
  if (factor.rescaled) factor.alike = share_of_alike_neighbours(factor.value);
  measure(factor);
  if (inexact || (rescaled && numerics.int8_scores)) factor.copies = count_copies(factor.value);
  factor.overflows = (cast && factor.largest > work.max) || (to_key && factor.largest > key.max);
}

}  // namespace attncheck::softmax

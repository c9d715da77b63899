// Splits rows into digits, multiplies those, and puts the products together again.
#include "reference/simd/digits.hpp"

#include <array>
#include <utility>

namespace attncheck::simd {
namespace {

constexpr int kDigits = 3;
constexpr int kPlaces = 2 * kDigits - 1;  // of a product
constexpr int64_t kTerms = kStepTerms<int8_t>;
constexpr int64_t kTogether = Right<int8_t>::kTogether;
// A place adds three products of bytes for each channel, in 32 bits.
constexpr int64_t kMostChannels = 1 << 15;

using Places = std::array<IntegerSums, kPlaces>;

void multiply(const MatrixUnit& unit, const Left<int8_t>* a, const Right<int8_t>* b, int64_t steps,
              int place, IntegerSums& sums) {
  const int lowest = std::max(place - kDigits + 1, 0);  // of a's digits; b's run the other way
  const int count = std::min(place + 1, kDigits) - lowest;
  unit.multiply(a + lowest * steps, b + (kDigits - 1 - place + lowest) * steps, count * steps,
                sums);
}

// Writes line i of a block of products.
void put_together(const Places& places, int64_t i, double line_unit, const double* column_units,
                  double scale, double* to) {
#pragma GCC unroll 4
  for (int64_t j = 0; j < kSide; j += kLanes) {
    Pack sum{};
#pragma GCC unroll 5
    for (int place = kPlaces - 1; place >= 0; --place) {
      Counts part;
      std::memcpy(&part, &places[place].at[i * kSide + j], sizeof part);
      sum = place == kPlaces - 1 ? to_pack(part) : 256 * sum + to_pack(part);
    }
    Pack units;
    std::memcpy(&units, column_units + j, sizeof units);
    sum *= scale * line_unit * units;
    std::memcpy(to + j, &sum, sizeof sum);
  }
}

}  // namespace

Digits::Digits(int64_t rows, int64_t width)
    : steps_((width + kTerms - 1) / kTerms), units_(sides_for(rows) * kSide) {
  if (width > kMostChannels) return;
  blocks_ = std::make_unique_for_overwrite<Right<int8_t>[]>(sides_for(rows) * kDigits * steps_);
}

Right<int8_t>* Digits::block(int64_t row) const {
  return blocks_.get() + row / kSide * kDigits * steps_;
}

void Digits::fill_row(const Grid& x, int64_t row) {
  const Pack* from = x[row];
  const int64_t packs = x.packs();
  Pack largest{};
  for (int64_t c = 0; c < packs; ++c) largest = max(largest, abs(from[c]));
  // Three signed bytes reach to 0.996 · 2^23. What is not finite is left over.
  const double unit =
      std::clamp(binade(splat(1.01 * max_of(largest)))[0], 0x1p-200, 0x1p200) / 0x1p22;
  units_[row] = unit;
  const double per_unit = 1 / unit;
  for (int64_t step = 0; step < steps_; ++step) {
    std::array<int32_t, kTerms> whole{};
    const int64_t first = step * kTerms / kLanes;
    const int64_t count = std::min(kTerms / kLanes, packs - first);
    const auto integers = [&](int64_t c) {
      return __builtin_convertvector(
          max(splat(-0x7f0000), min(splat(0x7f0000), per_unit * from[c])), Counts);
    };
    Pack misfits{};
    for (int64_t c = 0; c < count; ++c) {
      const Counts n = integers(first + c);
      std::memcpy(&whole[c * kLanes], &n, sizeof n);
      misfits = to_pack(n) * unit == from[first + c] ? misfits : 1;
    }
    for (int64_t k = 0, end = all_zero(misfits) ? 0 : count * kLanes; k < end; ++k) {
      if (whole[k] * unit == x.row(row)[step * kTerms + k]) continue;
      leftovers_.push_back({row, step * kTerms + k});
      whole[k] = 0;
    }
    for (int digit = 0; digit < kDigits; ++digit) {
      std::array<int8_t, kTerms> bytes;
      // With 128 added to each, the digits are the bytes of the sum.
      std::ranges::transform(whole, bytes.begin(), [digit](int32_t n) {
        return int8_t(((n + 0x808080) >> 8 * digit & 255) - 128);
      });
      Right<int8_t>& to = block(row)[(kDigits - 1 - digit) * steps_ + step];
      for (int64_t k = 0; k < kTerms / kTogether; ++k) {
        std::memcpy(to.at[k][row % kSide], &bytes[k * kTogether], kTogether);
      }
    }
  }
}

void Digits::fill(const Grid& x) {
  if (!blocks_) return;
  if (x.rows() > 0) std::fill_n(block(x.rows() - 1), kDigits * steps_, Right<int8_t>{});
  for (int64_t row = 0; row < x.rows(); ++row) {
    fill_row(x, row);
    // Each costs a few products for each row of the other factor.
    if (std::ssize(leftovers_) > 4 + x.rows() / 4) {
      *this = {};
      return;
    }
  }
}

// For each 32 lines and each digit, the lowest first, the steps.
std::vector<Left<int8_t>> Digits::as_left(Range lines) const {
  std::vector<Left<int8_t>> left(sides_for(lines.size()) * kDigits * steps_);
  for (int64_t i = 0; i < lines.size(); ++i) {
    const int64_t row = lines.begin + i;
    for (int64_t n = 0; n < kDigits * steps_; ++n) {
      const Right<int8_t>& from = block(row)[(kDigits - 1 - n / steps_) * steps_ + n % steps_];
      int8_t* to = left[i / kSide * kDigits * steps_ + n].at[i % kSide];
      for (int64_t k = 0; k < kTerms / kTogether; ++k) {
        std::memcpy(to + k * kTogether, from.at[k][row % kSide], kTogether);
      }
    }
  }
  return left;
}

std::span<const Digits::Leftover> Digits::leftovers(Range rows) const {
  return {std::ranges::lower_bound(leftovers_, rows.begin, {}, &Leftover::row),
          std::ranges::lower_bound(leftovers_, rows.end, {}, &Leftover::row)};
}

Grid times_transposed(const Grid& a, const Digits& of_a, Range lines, const Grid& b,
                      const Digits& of_b, const Columns& columns, double scale) {
  Grid product(lines.size(), columns.size());
  if (columns.size() == 0) return product;
  for (int64_t i = 0; i < lines.size(); ++i) product[i][product.packs() - 1] = Pack{};
  const int64_t steps = of_a.steps_;
  const auto left = of_a.as_left(lines);
  const MatrixUnit unit;
  Places places;
  int64_t start = 0;  // the column of a range's first row
  for (const Range& range : columns.ranges) {
    for (int64_t first = range.begin / kSide * kSide; first < range.end; first += kSide) {
      const Range rows{std::max(first, range.begin), std::min(first + kSide, range.end)};
      const int64_t column = start + rows.begin - range.begin;
      const Right<int8_t>* right = of_b.block(first);
      const char* ahead = reinterpret_cast<const char*>(right + kDigits * steps);
      const int64_t pace = kDigits * steps * int64_t{sizeof *right} / lines.size();
      for (int64_t top = 0; top < lines.size(); top += kSide) {
        for (int place = 0; place < kPlaces; ++place) {
          multiply(unit, &left[top / kSide * kDigits * steps], right, steps, place, places[place]);
        }
        for (int64_t i = top; i < std::min(top + kSide, lines.size()); ++i, ahead += pace) {
          double* to = product.row(i) + column;
          std::array<double, kSide> edge;
          put_together(places, i - top, of_a.units_[lines.begin + i], &of_b.units_[first], scale,
                       rows.size() == kSide ? to : edge.data());
          if (rows.size() < kSide) std::copy_n(&edge[rows.begin - first], rows.size(), to);
          fetch(to + kSide, kSide * sizeof(double));
          fetch(ahead, pace);
        }
      }
    }

    // What the integers left out, in the order of the channels whichever factor it belongs to.
    using Leftovers = std::span<const Digits::Leftover>;
    const auto add = [&](int64_t line, Leftovers x, int64_t row, Leftovers y) {
      double sum = 0;
      while (!x.empty() || !y.empty()) {
        const int64_t c =
            std::min(x.empty() ? INT64_MAX : x[0].channel, y.empty() ? INT64_MAX : y[0].channel);
        sum += a.row(line)[c] * b.row(row)[c];
        if (!x.empty() && x[0].channel == c) x = x.subspan(1);
        if (!y.empty() && y[0].channel == c) y = y.subspan(1);
      }
      product.row(line - lines.begin)[start + row - range.begin] += scale * sum;
    };
    const auto take = [](Leftovers& all, int64_t row) {
      size_t count = 0;
      while (count < all.size() && all[count].row == row) ++count;
      return std::exchange(all, all.subspan(count)).first(count);
    };
    Leftovers of_lines = of_a.leftovers(lines);
    const Leftovers of_range = of_b.leftovers(range);
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const Leftovers own = take(of_lines, line);
      Leftovers rest = of_range;
      if (own.empty()) {
        while (!rest.empty()) {
          const int64_t row = rest[0].row;
          add(line, own, row, take(rest, row));
        }
      } else {
        for (int64_t row = range.begin; row < range.end; ++row)
          add(line, own, row, take(rest, row));
      }
    }
    start += range.size();
  }
  return product;
}

}  // namespace attncheck::simd

// Exact dot products of 16-bit inputs on the matrix unit. A row is held as integers of three signed
// bytes, times a power of two.
#pragma once

#include <memory>
#include <span>

#include "reference/simd/matrix_unit.hpp"
#include "reference/simd/products.hpp"

namespace attncheck::simd {

class Digits {
 public:
  Digits() = default;
  // Makes room.
  Digits(int64_t rows, int64_t width);

  // Gives the room up if many elements are too small beside their row's largest, or too long.
  void fill(const Grid& x);
  explicit operator bool() const { return blocks_ != nullptr; }

  // As times_transposed, for the grids that filled the two. With a and b exchanged, it gives the
  // same bits.
  friend Grid times_transposed(const Grid& a, const Digits& of_a, Range lines, const Grid& b,
                               const Digits& of_b, const Columns& columns, double scale);

 private:
  // An element that the integers leave out.
  struct Leftover {
    int64_t row;
    int64_t channel;
  };

  void fill_row(const Grid& x, int64_t row);
  [[nodiscard]] Right<int8_t>* block(int64_t row) const;
  [[nodiscard]] std::vector<Left<int8_t>> as_left(Range lines) const;
  [[nodiscard]] std::span<const Leftover> leftovers(Range rows) const;

  int64_t steps_ = 0;  // for one digit of a row
  // For each 32 rows and each digit, the highest first, the steps.
  std::unique_ptr<Right<int8_t>[]> blocks_;
  std::vector<double> units_;  // of each row's integers
  std::vector<Leftover> leftovers_;
};

}  // namespace attncheck::simd

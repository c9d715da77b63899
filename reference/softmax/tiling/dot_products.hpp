// A tile of dot products, S or dP, with their errors.
#pragma once

#include "reference/softmax/bounds/dot_products.hpp"
#include "reference/softmax/tiling/input_matrix.hpp"

namespace attncheck::softmax {

// A view of one line. Its errors are stored, or else follow from the value and the norms.
struct DotLine {
  Line stored;
  DotProduct error;
  double line_norm2;
  const Pack* column_norm2;

  Packed operator[](int64_t j) const {
    return stored.variance != nullptr ? stored[j]
                                      : error(stored.value[j], line_norm2, column_norm2[j]);
  }
};

struct Dots {
  Lines lines;  // only their values, until `spell_out`
  DotProduct error;
  const double* line_norm2;
  Grid column_norm2;
  Grid copies;                 // see InputMatrix::copies_in
  std::vector<double> shared;  // a relative variance that is common to a whole line
  bool overflows = false;

  DotLine operator[](int64_t i) { return {lines[i], error, line_norm2[i], column_norm2[0]}; }
  // Stores the errors, so that more can be added to them.
  Lines& spell_out();
};

// scale · a[lines] · b[columns]ᵀ
Dots dot_products(const InputMatrix& a, Range lines, const InputMatrix& b, const Columns& columns,
                  double scale, const Numerics& numerics);

// The most that quantising Q to 8 bits adds to the scores, beside a K of that dtype.
void add_q8_query(Dots& s, const Grid& q, Range lines, const Grid& k, const Columns& columns,
                  double scale, DType key);

// What the roundings `int8_scores` and `fp8_tile_sums` add to the scores.
void add_int8_scores(Dots& s, const InputMatrix& a, const InputMatrix& b, double scale);
void add_short_sums(Dots& s, const InputMatrix& a, Range lines, const InputMatrix& b,
                    const Columns& columns, double scale);

}  // namespace attncheck::softmax

// A tile of dot products, S or dP, with their errors.
#pragma once

#include "reference/softmax/tiling/lines.hpp"

namespace attncheck::softmax {

// A view of one line. Its errors are stored, or else follow from the value and the column's norm.
struct DotLine {
  const Pack* value;
  const Pack* variance;
  const Pack* bias;
  const Pack* norm2;
  double variance_per_norm2;
  double relative_bias;
  double least_bias;

  Uncertain operator[](int64_t j) const {
    if (variance != nullptr) return {value[j], variance[j], bias[j]};
    return {.value = value[j],
            .variance = variance_per_norm2 * norm2[j],
            .bias = relative_bias * abs(value[j]) + least_bias};
  }
};

struct Dots {
  Lines lines;  // only their values, until `spell_out`
  Grid norm2;   // of each column
  Grid copies;  // of each column: how many elements of a line may share an element's error
  std::vector<double> variance_per_norm2;
  double relative_bias;
  double least_bias;
  std::vector<double> shared;  // a relative variance that is common to a whole line
  bool overflows = false;

  DotLine operator[](int64_t i) const;
  // Stores the errors, so that more can be added to them.
  Lines& spell_out();

  // Replaces each pack x by change(i, j, x).
  template <class Change>
  void update(Change change) {
    Lines& all = spell_out();
    each_pack(all.value, [&](int64_t i, int64_t j) { all[i].set(j, change(i, j, all[i][j])); });
  }
};

// scale · a[lines] · b[columns]ᵀ
Dots dot_products(const InputMatrix& a, Range lines, const InputMatrix& b, const Columns& columns,
                  double scale, const Numerics& numerics);

// The most that quantising Q to 8 bits adds to the scores, beside a K of that dtype.
void add_q8_query(Dots& s, const Grid& q, Range lines, const Grid& k, const Columns& columns,
                  double scale, DType key);

}  // namespace attncheck::softmax

// What the GPU is given: a batch of the CPU driver's own tiles, with room for their pairs. All
// pointers are the GPU's. The tiles are the same on both sides, since a bound depends on where its
// tile's columns begin, and the two sides can then be compared closely.
#pragma once

#include "reference/softmax/bounds/long_sums.hpp"
#include "reference/softmax/bounds/options.hpp"

namespace attncheck::softmax::gpu {

// Sums whose running values do not matter are split after this many columns, among blocks.
inline constexpr int64_t kStretch = 16 * kChunk;

ATTNCHECK_HOST_DEVICE constexpr int64_t parts_of(int64_t whole, int64_t part) {
  return (whole + part - 1) / part;
}

// Uncertain numbers, as three arrays.
struct Planes {
  double* value;
  double* variance;
  double* systematic;

  ATTNCHECK_HOST_DEVICE Scalar operator[](int64_t i) const {
    return {value[i], variance[i], systematic[i]};
  }
  ATTNCHECK_HOST_DEVICE void set(int64_t i, const Scalar& x) const {
    value[i] = x.value;
    variance[i] = x.variance;
    systematic[i] = x.systematic;
  }
  [[nodiscard]] ATTNCHECK_HOST_DEVICE Planes from(int64_t i) const {
    return {value + i, variance + i, systematic + i};
  }
};

// See InputMatrix.
struct Factor : InputFacts {
  const double* value;
  int64_t stride;
  int64_t width;
  const double* norm2;
  const double* copies;  // null: each row counts once

  [[nodiscard]] ATTNCHECK_HOST_DEVICE double copies_of(int64_t row) const {
    return copies == nullptr ? 1 : copies[row];
  }
};

// See Query.
struct QueryOptions {
  Range window;
  double position;
  double slope;
  double sink;
  double d_lse;
};

inline constexpr uint8_t kHidden = 1;
inline constexpr uint8_t kDropped = 2;

struct RowFacts {
  double coherence;
  bool overflows;
  bool delta_overflows;  // only in O's
};

// See Sums.
struct Output {
  Planes elements;
  int64_t stride;
  RowFacts* rows;

  [[nodiscard]] ATTNCHECK_HOST_DEVICE Planes row(int64_t i) const {
    return elements.from(i * stride);
  }
};

// See Slice.
struct Head {
  Factor q, k, v, d_o;
  int64_t per_head;
  int64_t keys;
  const QueryOptions* queries;
  const double* bias;    // [queries, keys], or null
  const uint8_t* flags;  // the same: kHidden and kDropped
  QueryState<double>* states;
  Scalar* dsinks;
  Output o, lse, dq, dk, dv;
};

// How much room some tiles take, in elements of each kind of array.
struct Extent {
  int64_t lines = 0;
  int64_t pairs = 0;
  int64_t chunks = 0;  // rows of channels, one for each chunk of each line
  int64_t stretches = 0;
};

struct Tile {
  const Head* head;
  int64_t first_line;
  int64_t lines;
  // Its columns are `length` rows from `first_column` on, in each of `ranges` query heads.
  int64_t first_column;
  int64_t length;
  int64_t ranges;
  Extent before;  // the batch's earlier tiles

  [[nodiscard]] ATTNCHECK_HOST_DEVICE int64_t columns() const { return ranges * length; }
  // The row of the input that a column stands for.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE int64_t row_of(int column) const {
    if (ranges == 1) return first_column + column;
    return column / int(length) * head->per_head + first_column + column % int(length);
  }
  // Each line has one place to spare, for the sink.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE int64_t first_pair(int64_t line) const {
    return before.pairs + line * (columns() + 1);
  }
  // Into how many parts of up to `step` columns a line falls. No part crosses the end of a range.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE int64_t parts(int64_t step) const {
    return ranges * parts_of(length, step);
  }
  // `step` is kChunk or kStretch.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE int64_t first_part(int64_t line, int64_t step) const {
    return (step == kChunk ? before.chunks : before.stretches) + line * parts(step);
  }
  [[nodiscard]] Extent after() const {
    return {before.lines + lines, first_pair(lines), first_part(lines, kChunk),
            first_part(lines, kStretch)};
  }
};

// For each pair. Those that the profile does not need are null.
struct DotPlanes {
  double* value;
  double* energy;        // scale² Σ (a b)², of their sizes
  double* exact_energy;  // the same, of their values
  double* steps;         // Σ |the sum of each step of a short accumulator|
};

// The x of a sum Σ x b, for each pair.
struct Terms : Planes {
  int32_t* ties;
};

// Of a sum Σ x b, for each channel: the value of each chunk, and the rest for each stretch. See
// SumFacts. Those that the profile does not need are null.
struct PartPlanes : Planes {
  double* term_energy;
  double* size;
  double* seen_size;
};

// What one kernel leaves of a line for the next.
struct Notes {
  struct Sum {
    Tally<double> tally;
    double shared;
    bool overflows;
  };
  Sum of_p;
  Sum of_ds;
  WeightErrors<double> weights;
  DeltaErrors<double> delta;
  double common;  // along a key: the largest common error of its queries
};

// What all the tiles of a case share. See Slice.
struct Rules {
  Numerics numerics;
  double scale;
  double softcap;
  double fixed_shift;  // −∞: none
  double bias_variance;
  double sink_variance;
  double truncation;
  bool drops;
  bool backward;
  Dropout drop;
  Format weights;
  Format score_gradients;
  Format stored;
};

struct Batch {
  Rules rules;
  bool along_query;
  const Tile* tiles;
  int64_t tile_count;
  int64_t most_lines;  // of a tile
  int64_t most_columns;
  int64_t most_ranges;
  int64_t width;  // the larger head dim

  DotPlanes s, dp;
  Terms p, ds;
  PartPlanes parts;
  double* mean_key;       // for each stretch and channel: P K
  int32_t* channel_ties;  // for each line and channel
  Notes* notes;           // for each line
};

}  // namespace attncheck::softmax::gpu

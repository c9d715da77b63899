// Softmax attention for one KV head of one sequence, a tile of whole lines at a time.
// S = c Q Kᵀ, P = softmax(S), O = P V; dV = Pᵀ dO, dP = dO Vᵀ, dS = P (dP − Δ), dQ = c dS K and
// dK = c dSᵀ Q. A tile holds whole lines of the sum that it forms, so that ties can be counted.
#pragma once

#include "reference/softmax/bounds/eight_bits.hpp"
#include "reference/softmax/bounds/options.hpp"
#include "reference/softmax/pairs.hpp"
#include "reference/softmax/tiling/rounding.hpp"
#include "reference/softmax/tiling/sums.hpp"

namespace attncheck::softmax {

struct Slice {
  InputMatrix q;  // head after head
  InputMatrix k;
  InputMatrix v;
  InputMatrix d_o;             // as q; empty without a backward pass
  int64_t per_head;            // queries
  std::vector<Query> queries;  // as q. Within a head, neither end of the window ever falls.
  const Settings& settings;
  double bias_variance;  // relative, where a bias may be cast
  double sink_variance;
  Numerics numerics;
  bool wants_dbias;
  Format stored;                           // the format in which the backward pass finds O
  std::vector<QueryState<double>> states;  // as q: written by query_tile, read by key_tile

  [[nodiscard]] bool has_fixed_shift() const {
    return numerics.fixed_shift && !std::isinf(settings.fixed_shift);
  }
  [[nodiscard]] Scalar sink_score(int64_t row) const {
    return sink(queries[row].sink, sink_variance);
  }
  // Of P and dS.
  [[nodiscard]] Format weight_format() const {
    if (numerics.fp8_weights) return fp8_weight_format(numerics);
    return numerics.weights ? numerics.work : kFp32;
  }
  // The relative variance with which tf32 may also truncate them.
  [[nodiscard]] double truncation() const {
    return numerics.tf32_operands ? variance_of(kTf32) : 0;
  }
  [[nodiscard]] Dropout dropout() const {
    const double boost = 1 / (1 - settings.dropout);
    return {boost, weight_format().round(boost), weight_format()};
  }
  [[nodiscard]] Rounder weight_rounder(int64_t length, const Format& format) const {
    return {length, format, truncation(), numerics.bounds};
  }
};

struct QueryTile {
  Range keys;  // that its rows can see
  Sums o;
  Sums lse;
  Sums dq;
  bool delta_overflows = false;
  Lines dbias;  // over `keys`
  bool dbias_overflows = false;
  std::vector<Scalar> dsinks;  // each row's term
};

struct KeyTile {
  Sums dk;
  Sums dv;
};

// The lines of each tile. A tile's queries lie within one head, or are those of one token.
std::vector<Range> query_tiles(const Slice& slice);
std::vector<Range> key_tiles(const Slice& slice);
// The columns of such a tile: the keys in its windows, or the rows of each head whose windows meet
// its keys.
Range keys_seen_by(const Slice& slice, Range rows);
std::vector<Range> queries_that_see(const Slice& slice, Range keys);

QueryTile query_tile(Slice& slice, Range rows);
// Needs every query_tile first.
KeyTile key_tile(const Slice& slice, Range keys);

}  // namespace attncheck::softmax

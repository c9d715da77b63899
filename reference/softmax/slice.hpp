// Softmax attention for one KV head of one sequence, a tile of whole lines at a time.
#pragma once

#include "reference/cosine/unit_vectors.hpp"
#include "reference/softmax/scores.hpp"

namespace attncheck {

struct Slice {
  Factor q;  // head after head
  Factor k;
  Factor v;
  Factor d_o;                  // as q; empty without a backward pass
  int64_t per_head;            // queries
  std::vector<Query> queries;  // as q. Within a head, neither end of the window ever falls.
  double scale;
  double dropout;
  double fixed_shift;
  Scoring scoring;
  bool wants_dbias;
  Format stored;                   // the format in which the backward pass finds O
  std::vector<QueryState> states;  // as q: written by query_tile, read by key_tile
  Lengths q_lengths;               // empty unless Q and K are unit vectors
  Lengths k_lengths;

  [[nodiscard]] const Numerics& numerics() const { return scoring.numerics; }
};

struct QueryTile {
  Range keys;  // that its rows can see
  Sums o;
  Sums lse;
  Sums dq;
  bool delta_overflows = false;
  Lines dbias;                 // over `keys`
  std::vector<Scalar> dsinks;  // each row's term
};

struct KeyTile {
  Sums dk;
  Sums dv;
};

// The rows lie within one head.
QueryTile query_tile(Slice& slice, Range rows);
// Needs every query_tile first.
KeyTile key_tile(const Slice& slice, Range keys);

}  // namespace attncheck

// Softmax attention for one KV head of one sequence, a tile of whole lines at a time.
#pragma once

#include "reference/softmax_weights.hpp"

namespace attncheck {

struct Slice {
  Factor q;  // head after head, each with `visible.size()` queries
  Factor k;
  Factor v;
  Factor d_o;                  // as q; empty without a backward pass
  std::vector<Range> visible;  // the keys of each query of a head; neither end ever falls
  double scale;
  Format stored;  // the format in which the backward pass finds O
  Numerics numerics;
  std::vector<QueryState> queries;  // written by query_tile, read by key_tile
};

struct QueryTile {
  Sums o;
  Sums lse;
  Sums dq;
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

// A tile of pairs, and what both passes need of it: the scores and dP, with their errors.
#pragma once

#include "reference/softmax/tiling/dot_products.hpp"
#include "reference/softmax/tiling/slice.hpp"

namespace attncheck::softmax {

// Queries down and keys across, or the other way round.
struct Tile {
  const Slice& slice;
  bool along_query;  // a line belongs to one query
  Range lines;
  Columns columns;
  Dropout drop;
  Dots s;       // −∞ for hidden pairs, and in the rest of a line's last pack
  Lines slope;  // the softcap's derivative
  Grid keep;    // dropout's mask
  Dots dp;      // after dropout, where there is a backward pass

  [[nodiscard]] int64_t packs() const { return packs_for(columns.size()); }
  // Q and K, in the order of the tile.
  [[nodiscard]] const InputMatrix& down() const { return along_query ? slice.q : slice.k; }
  [[nodiscard]] const InputMatrix& across() const { return along_query ? slice.k : slice.q; }
};

// The keys are one range.
Tile make_tile(const Slice& slice, bool along_query, Range lines, std::vector<Range> columns);

// Writes a line of P = softmax(S), as the forward pass normalises it. A score of −∞ is hidden, and
// `sink` is one more score, for which `p` needs a pack to spare.
QueryState<double> softmax_line(DotLine keys, int64_t packs, const Scalar& sink,
                                const Numerics& numerics, Line p);

// Finds dQ, dbias and dsinks of a tile whose forward pass is done. It uses up dP.
void query_gradients(Tile& tile, QueryTile& result);

}  // namespace attncheck::softmax

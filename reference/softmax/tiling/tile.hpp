// A tile of pairs, and what both passes need of it: the scores and dP, with their errors.
#pragma once

#include "reference/softmax/tiling/slice.hpp"

namespace attncheck::softmax {

// Multiplies P or dP by keep / (1 − rate). Like a weight, that factor may be rounded, and so may
// the product once more.
class Dropout {
 public:
  explicit Dropout(const Slice& slice);

  Uncertain operator()(const Uncertain& x, Pack keep) const {
    Uncertain y = where(keep == 1, product(x, spread(kept_), splat(kept_.value + kept_.bias)));
    const Pack half_ulp = u_ * max(binade(y.value), min_normal_);
    y.variance += square(min(half_ulp, abs(y.value))) * (1.0 / 3);
    return y;
  }

 private:
  Scalar kept_;
  double u_;
  double min_normal_;
};

// Without a running maximum, weights underflow before they are normalised, by steps of this size.
inline double underflow_step(const Format& format) {
  return std::max(format.u() * format.min_normal, kFp32.min_normal);
}

// Queries down and keys across, or the other way round.
struct Tile {
  const Slice& slice;
  bool along_query;  // a line belongs to one query
  Range lines;
  Columns columns;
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

Scalar sink_score(const Slice& slice, const Query& query);

// Finds dQ, dbias and dsinks of a tile whose forward pass is done. It uses up dP.
void query_gradients(Tile& tile, QueryTile& result);

}  // namespace attncheck::softmax

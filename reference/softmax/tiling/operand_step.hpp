// The hook for an operator whose kernels compute Q and K from its inputs before the softmax, as
// cosine attention normalises them. The operator takes that step on the values, calls
// evaluate_softmax, and finishes dQ and dK. Through the hook, the step's errors enter the tiles.
#pragma once

#include "reference/softmax/tiling/tile.hpp"

namespace attncheck::softmax {

// A tile of dS. Its values have taken the place of dP.
struct ScoreGradients {
  Grid variance;
  Grid systematic;
  Grid ties;
};

// Several threads call it at once.
class OperandStep {
 public:
  virtual ~OperandStep() = default;

  // The relative variance of each element of Q and K. It counts as a cast in every product.
  [[nodiscard]] virtual double element_variance() const = 0;
  // For each row of Q or K, the errors that several of its elements share. The matrix keeps them
  // for the two methods below.
  [[nodiscard]] virtual Lines shared_errors(const InputMatrix& x) const = 0;
  virtual void add_score_errors(Tile& tile) const = 0;
  // Takes g = dS · tile.across(), the gradient of the tile's lines, back through the step. `shift`
  // is one σ of an error that moves a whole row of g at once, or empty.
  virtual void take_back(Sums& g, const Tile& tile, const ScoreGradients& ds,
                         const Grid& shift) const = 0;
};

}  // namespace attncheck::softmax

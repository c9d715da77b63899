// How the errors of unit vectors enter the tiles of softmax attention.
#pragma once

#include "reference/softmax/tiling/operand_step.hpp"

namespace attncheck::cosine {

using namespace softmax;

// Q and K are unit vectors that the kernel computed, in groups of `width` channels.
class UnitVectors : public OperandStep {
 public:
  UnitVectors(int64_t width, const Numerics& numerics) : width_(width), numerics_(numerics) {}

  [[nodiscard]] double element_variance() const override;
  // The relative error in the length of each group.
  [[nodiscard]] Lines shared_errors(const InputMatrix& unit) const override;
  void add_score_errors(Tile& tile) const override;
  // Turns g into g − y (y·g), for each group y of the tile's lines.
  void take_back(Sums& g, const Tile& tile, const ScoreGradients& errors,
                 const Grid& shift) const override;

 private:
  [[nodiscard]] Range channels_of(int64_t group) const {
    return {group * width_, (group + 1) * width_};
  }

  int64_t width_;
  Numerics numerics_;
};

}  // namespace attncheck::cosine

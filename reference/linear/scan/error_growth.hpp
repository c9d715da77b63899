// How a scan's errors grow and fade from token to token, as far as its inputs alone decide that.
// The Greek letters are those of docs/linear-error-model.md.
#pragma once

#include "reference/linear/bounds/precision.hpp"
#include "reference/linear/scan/scan.hpp"

namespace attncheck::linear {

enum class Direction { forward, backward };

Precision precision_of(const Scan& s);

struct Decays {
  Matrix by_channel;  // eᵍ; one column if all key channels share it
  Vector slowest;     // the largest of each row

  // A token's decays, with one for each of d key channels.
  [[nodiscard]] auto at(int64_t t, int64_t d) const {
    return Vector::Map(&by_channel(t, 0), d, Eigen::InnerStride<>(by_channel.cols() > 1 ? 1 : 0));
  }
};

Decays decays_of(const Matrix& g);

// For one direction of a scan, with a row or an element for each token.
struct ErrorGrowth {
  const Decays* decays;
  Direction direction;
  Matrix noise;           // κ: the relative variance that the step adds to the decayed state
  Vector retained;        // λ: the share of the error's variance that the low-rank term leaves
  Vector repeats;         // n: the weight of a token's variance, as equal tokens err alike
  Vector unerased;        // the share of an error along the keys that is not yet erased
  double memory = 1;      // the most tokens that the state remembers
  double systematic = 0;  // the relative error of the state's oldest part

  [[nodiscard]] int64_t tokens() const { return noise.rows(); }
  [[nodiscard]] int64_t token_at(int64_t step) const {
    return direction == Direction::forward ? step : tokens() - 1 - step;
  }
};

ErrorGrowth error_growth(const Scan& s, const Precision& precision, const Decays& decays,
                         Direction direction);

}  // namespace attncheck::linear

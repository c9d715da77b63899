// The features of a case by which kernels choose their code, each in a few classes. `combinations`
// draws every pair of classes, and the verdict counts the pairs that were compared.
#pragma once

#include <functional>

#include "properties/generate/generator.hpp"

namespace attncheck::inline properties {

inline constexpr int64_t kShortestOfTwoTiles = 65;  // tokens
// Sequences, after which the lengths in a large batch repeat, so that its case line stays short.
inline constexpr int64_t kPeriodOfLengths = 23;

struct FeatureClass {
  std::string name;  // as in "tk over 65536"
  std::function<bool(const Case&)> holds;
  // Moves a small, plain case into the class.
  std::function<Case(Draw&, Case)> give;
};

using Feature = std::vector<FeatureClass>;

// The size, the option, the input pattern, the dtype, the heads in a group and the head dim, where
// the operator has them. A case can be in several classes of the first two.
const std::vector<Feature>& features_of(const Signature& signature);

}  // namespace attncheck::inline properties

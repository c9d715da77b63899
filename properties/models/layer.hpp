// One kind of attention layer of a real model, and the cases that have its shape.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "fixtures/where.hpp"

namespace attncheck::inline properties {

struct Layer {
  std::string model;
  Case shape;  // at the longest context

  // As in "gemma-2-9b: hq=16 hkv=8 d=256 softcap=50, causal".
  [[nodiscard]] std::string name() const;
  // The conditions under which a case has the layer's sizes along an axis.
  [[nodiscard]] Where sizes(Axis axis) const;
  // Those under which it has its mask, its scale and what else changes the scores.
  [[nodiscard]] Where options() const;
  // The fewest keys with which its window, if it has one, hides a key.
  [[nodiscard]] int64_t least_keys() const;
  // Whether the case has all of these, and differs only in its batch, lengths and storage.
  [[nodiscard]] bool is_shape_of(const Case& c) const;
};

// Of a call, what its layer decides: the sizes, and the options that change the scores.
Case layer_shape(const Case& call);

// The first of the conditions that no case of the layer's shape meets, or null.
const Clause* obstacle(const Where& where, const Layer& layer);

// The part that one of so many tensor-parallel ranks computes. Throws UsageError.
Layer on_one_rank(Layer layer, int64_t ranks);

// The layer whose shape the case has, or else one whose heads it has, or else null.
const Layer* layer_of(const Case& c, std::span<const Layer> layers);

}  // namespace attncheck::inline properties

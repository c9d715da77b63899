// Draws cases of softmax and cosine attention, inside a RapidCheck property.
#pragma once

#include "reference/operator.hpp"

namespace attncheck {

// The fast reference takes this many queries or keys as a tile.
inline constexpr int64_t kTile = 64;

inline bool is_cosine(const Case& c) { return c.signature->name == "cosine_attention"; }

// It shrinks towards `least`.
int64_t draw(int64_t least, int64_t most);
// The options come from the signature, so a new one is drawn before any reference has it.
Case draw_case(const Signature& signature);
// A case of several tiles with that option, and now and then with other uncommon ones.
Case draw_uncommon_case(const Signature& signature, const Option& wanted);

// The case's inputs, and a mask for its dropout.
Arrays inputs_with_dropout(const Case& c);

}  // namespace attncheck

// Spares a tensor a second judgement.
#pragma once

#include <cstring>

#include "properties/judge/judge.hpp"

namespace attncheck::inline properties {

// The outputs but those that are, bit for bit, in `judged`: they would get the same verdict.
inline Outputs without_repeats(Outputs outputs, const Outputs& judged) {
  std::erase_if(outputs.values, [&](const auto& tensor) {
    const auto& [name, array] = tensor;
    const auto earlier = judged.values.find(name);
    return earlier != judged.values.end() && array.size() > 0 &&
           earlier->second.shape == array.shape &&
           judged.dtypes.at(name) == outputs.dtypes.at(name) &&
           std::memcmp(array.values.data(), earlier->second.values.data(),
                       array.size() * sizeof(double)) == 0;
  });
  return outputs;
}

}  // namespace attncheck::inline properties

// The format that an output may have had before its own.
#pragma once

#include <optional>

#include "reference/profile.hpp"

namespace attncheck::inline properties {

// A kernel that casts its operands down may compute a wider output in the working format.
inline std::optional<Format> passes_through(const Operand& operand, DType dtype,
                                            const Numerics& numerics) {
  const Format& own = info(dtype).format;
  const bool cast_back = numerics.cast_operands && operand.role != Role::statistic &&
                         !numerics.tf32_operands &&
                         (own.digits > numerics.work.digits || own.max > numerics.work.max);
  return cast_back ? std::optional(numerics.work) : std::nullopt;
}

}  // namespace attncheck::inline properties

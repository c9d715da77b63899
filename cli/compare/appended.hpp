// What a file says of an append: the lengths before it, RoPE's tables, and the caches after it.
#pragma once

#include "cli/compare/names.hpp"
#include "fixtures/case.hpp"
#include "properties/result.hpp"

namespace attncheck {

// All of these throw UsageError.

// Where only seqused_before gives lengths, adds the new tokens to them. The case has its tq.
void derive_key_lengths(Case& c, const NamedTensors& named);

// The queries of an append or of a draft tree are among the keys.
void require_queries_among_keys(const Case& c, const NamedTensors& named);

// Cuts or extends a table of any length to the rows that the case has.
Array fit_rotary_table(const Case& c, const Operand& operand, Array saved);

// The reference sees only the slots in use. This holds the others of a cache, as it was saved
// `after` the call, against those `before` it.
std::optional<Finding> find_stray_write(const Case& c, const NamedTensors& named,
                                        const Operand& operand, const Array& before,
                                        const Array& after);

}  // namespace attncheck

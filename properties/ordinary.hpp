// Which cases a kernel can be expected to take. docs/python.md defines them for users.
#pragma once

#include "fixtures/case.hpp"

namespace attncheck::inline properties {

// Its tensors are dense, not empty, and of their default dtypes. A declared domain is a promise for
// such cases only, since it says nothing of views, empty batches or what autocast brings.
bool is_plain(const Case& c);

// A plain case with aligned rows, no quantised tensor, no empty sequence, a positive scale and
// moderate values.
bool is_ordinary(const Case& c);

inline constexpr int64_t kLargestGrid = 65535;  // of a CUDA launch, along its second and third axes

// What few models reach: a scale of 0 or less, extreme values, misaligned rows, mixed dtypes, an
// empty tensor or sequence, a size past 65535, or offsets past 2^31.
bool is_edge(const Case& c);

// No extreme pattern, no gain, no NaN in unused slots and no -inf in a bias.
bool has_moderate_values(const Case& c);

// The same call, with normal inputs in place of the case's pattern, gains and gates.
Case with_moderate_values(Case c);

// The same call, with every tensor dense and in the kernel's own layout.
Case with_dense_tensors(Case c);

inline constexpr int64_t kLongestDraft = 4;  // the queries of a step of speculative decoding
// Tokens. From about here, kernels split the keys or choose another schedule.
inline constexpr int64_t kLongContext = 2048;

// The length of the keys, or of the one sequence of a recurrence.
int64_t tokens_of(const Case& c);

}  // namespace attncheck::inline properties

// What a file's optional tensors say about its case: masks, biases, states, lengths and pages.
#pragma once

#include "cli/compare/names.hpp"
#include "fixtures/case.hpp"

namespace attncheck {

// Whether it holds only 0 and 1.
bool is_boolean(const Array& array);

// All of these throw UsageError.

Array load_index(const FileTensor& tensor, size_t rank);

// Switches on the options whose tensors are there, and takes the lengths from the index tensors.
void adopt_optional(Case& given, NamedTensors& named);

// A block table, or a CSR one.
bool has_page_table(const NamedTensors& named);

// The lengths of the keys that a CSR table gives, once the case has the size of a page.
void derive_csr_lengths(Case& c, const NamedTensors& named);

// Whether the file holds it packed or paged. Without index tensors, it holds it padded.
bool is_saved_rearranged(const Case& c, const NamedTensors& named, const Operand& operand);

// Of an option such as `bias`, the value under which its tensor has the saved shape, or else one
// to which that shape broadcasts.
Case with_saved_shape(const Case& c, const Operand& operand, const Index& saved);

// From the tensor as it was saved to what the reference takes.
Array as_padded(const Case& c, const NamedTensors& named, const Operand& operand, Array saved);

}  // namespace attncheck

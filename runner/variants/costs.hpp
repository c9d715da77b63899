// Measures with dry calls which keys of a case cost a compilation.
#pragma once

#include "properties/generate/variants.hpp"
#include "runner/variants/compiler.hpp"

namespace attncheck::inline runner {

// Varies one key of the case at a time, and fills in Variants::free_keys and Variants::switches.
void measure_keys(const Kernel& kernel, Compiler& compiler, const Case& c, Variants& variants);

// The same for a compiler that cannot be asked, such as torch.compile: dtypes, head dims, gradients
// and optional features cost a compilation, and other sizes and numbers do not.
void assume_keys(const Signature& signature, Variants& variants);

// Fills in Variant::sizes, for the batch and the lengths.
void measure_sizes(const Kernel& kernel, Compiler& compiler, Variants& variants);

}  // namespace attncheck::inline runner

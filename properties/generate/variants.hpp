// The many cases that a kernel's variants can run without another compilation.
#pragma once

#include <string_view>

#include "harness/kernel.hpp"
#include "harness/variants.hpp"

namespace attncheck::inline properties {

// The case, with the variant's value for each key that would otherwise need other code.
Case fitted(const Variants& variants, const Variant& variant, Case c);

// Whether it runs on code that is compiled. So does any case of a kernel without variants.
bool is_cheap(const Variants& variants, const Case& c);
bool is_cheap(const Kernel& kernel, const Case& c);

// Whether the property's cases differ from all others in a way that compilers specialise on.
bool has_own_variants(std::string_view property);
// Those of them that choose heads and head dims too, and so start from no shared variant.
bool has_own_sizes(std::string_view property);

}  // namespace attncheck::inline properties

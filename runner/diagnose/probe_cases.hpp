// The cases on which a Python function is probed.
#pragma once

#include "harness/kernel.hpp"

namespace attncheck::inline runner {

// Where probing may start, the likeliest first. In each, the axes differ in size, so that a
// function which confuses two of them shows it.
std::vector<Case> plain_cases(const Kernel& kernel);

// Cases that have the features of `c`, and differ from it in the sizes along one axis or in an
// option.
std::vector<Case> siblings(const Case& c);

std::vector<int64_t> sizes_to_try(Axis axis, bool compiles);

// Whether it has another dimension's size by default, as tk has that of tq.
bool copies(const Dimension& dimension);

// Whether the option brings an input into a case or, without `inputs`, an output.
bool brings(const Signature& signature, const Option& option, bool inputs);

// The quantised dtypes that the kernel names.
std::vector<std::string> cache_dtypes(const Kernel& kernel);
Case with_cache(Case c, const std::string& dtype);

}  // namespace attncheck::inline runner

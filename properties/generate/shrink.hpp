// Finds a smaller case that still fails.
#pragma once

#include <functional>
#include <vector>

#include "properties/result.hpp"

namespace attncheck::inline properties {

// Every consistent case that is one step smaller or plainer, the boldest steps first. Head dims and
// dtypes come last, since a kernel may have to compile for them.
std::vector<Case> smaller_cases(const Case& c);

// Follows the shrink tree to a case none of whose children `fails`.
Case shrink(const Case& c, const std::function<bool(const Case&)>& fails);

// Whether an error is far beyond any rounding. Such a failure is neither grouped with one that is
// just outside its bound, nor shrunk into one.
bool is_gross(const Result& result);

// The keys that a case can do without: not its sizes, its dtype or its seed.
std::vector<std::string> optional_keys(const Case& c);

}  // namespace attncheck::inline properties

// Which failures are shown as one, and in which order, in a run and in a report of several.
#pragma once

#include <set>

#include "properties/result.hpp"

namespace attncheck::inline runner {

// Whether it says that a tensor's values are wrong, missing or unstable.
bool is_about_values(const Finding& finding);

// Whether its values are finite, and not far outside their bounds.
bool is_subtle(const Result& result);

// What findings of one fault have in common: the tensor whose values are wrong, the kind of
// exception, or else the symptom.
std::string mark_of(const Finding& finding);
// Those of a failing result's findings that may have the same cause as its first.
std::set<std::string> marks_of(const Result& result);

// Whether its case passed in some of its runs.
bool comes_and_goes(const Failure& failure);

// Failing results, before they are shrunk.
bool look_alike(const Result& a, const Result& b);

// Shrunk failures with the same kind of finding, whose triggers name the same features.
bool have_one_cause(const Failure& a, const Failure& b);

// The gravest first. A silent fault gives finite, wrong values; a loud one a NaN, an exception or a
// crash. An edge is what `is_edge` says of the smallest case.
enum class Rank { silent, loud, silent_at_edge, loud_at_edge };
Rank rank_of(const Failure& failure);

}  // namespace attncheck::inline runner

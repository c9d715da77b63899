// Which failures are shown as one, in a run and in a report of several.
#pragma once

#include "properties/result.hpp"

namespace attncheck::inline runner {

// Failing results, before they are shrunk.
bool look_alike(const Result& a, const Result& b);

// Shrunk cases that differ in nothing but their data, their dtype and their head dims.
bool have_one_cause(const Failure& a, const Failure& b);

}  // namespace attncheck::inline runner

// Says why saved tensors are not finite or not right.
#pragma once

#include "cli/compare/saved_call.hpp"

namespace attncheck {

// A line for each input that holds a NaN or an infinity.
std::vector<std::string> non_finite_inputs(const Dump& dump);

// Whether the kernel or the dtype's range is to blame for a NaN or an infinity, whether it is in
// the outputs or, where there are none, only to be expected. Empty when there is nothing to blame.
std::string diagnose_range(const Dump& dump, const Expectations& expected,
                           const std::vector<Finding>& findings, const std::string& profile,
                           int threads);

// Another convention or a looser profile with which the outputs would pass. Where they come from
// the files of `source`, other ways to read those are tried first.
std::vector<std::string> find_hints(const Dump& dump, const std::vector<Finding>& findings,
                                    const std::string& profile, int threads,
                                    const SavedCall* source = nullptr);

}  // namespace attncheck

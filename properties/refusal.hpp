// Decides whether an exception is a kernel's refusal of a case, or its fault. docs/python.md has
// the rule as a table.
#pragma once

#include "properties/trial.hpp"

namespace attncheck::inline properties {

// From the case and the exception alone.
bool is_fault(const Kernel& kernel, const Case& c, const Raised& raised);

// A check of the arguments is a refusal only if it depends on nothing else. This calls the worker
// again to find out, and returns what else it depends on, or nothing.
std::string hidden_cause(Trial& trial, Worker& worker, const Call& call, const Raised& raised);

}  // namespace attncheck::inline properties

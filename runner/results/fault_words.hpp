// A fault in one plain line, as in "dk is wrong with GQA and a causal mask".
#pragma once

#include "runner/diagnose/causes.hpp"

namespace attncheck::inline runner {

// As in "dk is wrong" and "it crashes".
std::string describe_symptom(const Finding& finding);

// Its symptom, its tensor and its trigger.
std::string describe_fault(const Failure& failure);

// As in "silent_at_edge".
const char* recorded_name(Rank rank);

// As in "a, b and c".
std::string listed(std::vector<std::string> items, const std::string& last_word = "and");

}  // namespace attncheck::inline runner

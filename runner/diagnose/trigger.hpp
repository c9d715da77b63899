// A fault's trigger: the conditions under which it shows, as in "hkv!=hq causal!=none".
#pragma once

#include <functional>

#include "fixtures/where.hpp"
#include "properties/result.hpp"

namespace attncheck::inline runner {

// What one more case says about a fault. `unknown`: another fault hid the answer, or there was no
// time to ask.
enum class Shows { yes, no, refused, unknown };

// Changes one feature of a shrunk case at a time, and keeps a condition for each that matters. The
// result holds for `smallest`, and is empty for a fault that shows in every case. Whether a
// `subtle` error passes its bound depends on the sizes and the data, so an option that it needs is
// all that its trigger names.
Where find_trigger(const Case& smallest, const std::function<Shows(const Case&)>& shows,
                   bool subtle = false);

// Conditions that hold wherever those of either trigger do.
Where widened(const Where& a, const Where& b);

// It holds just where the condition of a trigger does not.
Clause negated(Clause clause);

// To and from the text of Failure::trigger. Nothing, where the trigger is not known.
std::string to_string(const Where& trigger);
std::optional<Where> trigger_of(const Failure& failure);

}  // namespace attncheck::inline runner

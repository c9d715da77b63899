// accuracy: every element of every output and gradient lies within its bound.
#include "properties/property.hpp"

namespace attncheck::inline properties {

void check_accuracy(Trial& trial) { trial.judge(trial.run(trial.call())); }

extern const Property kAccuracy{.name = "accuracy",
                                .summary = "every output and gradient is within its bound",
                                .weight = 8,
                                .draw = [](Draw& draw) { return draw.any_case(); },
                                .check = check_accuracy};

}  // namespace attncheck::inline properties

// Asks of wrong values whether they are rounding or a known mistake.
#pragma once

#include "properties/judge/judge.hpp"

namespace attncheck::inline runner {

// Beyond this much work, trying twenty references would take longer than the run itself.
inline constexpr double kMostHintWork = 1e9;

// A call that failed.
struct FailedCall {
  const Arrays& inputs;
  const Outputs& outputs;
  const std::vector<Finding>& findings;
  int threads = 1;
};

// Whether the outputs pass against that case's reference, or a wrong one, and could have failed it.
bool fits(const FailedCall& call, const Case& c, const std::string& profile,
          const Evaluate& wrong = nullptr);

// No rounding multiplies a whole tensor by one factor.
bool may_be_rounding(const Finding& finding);

// Words the first of the mistakes that fit, or else the first of the looser profiles that do.
std::vector<std::string> word_hints(const std::vector<std::string>& mistakes,
                                    const std::string& profile,
                                    const std::vector<std::string>& looser);

}  // namespace attncheck::inline runner

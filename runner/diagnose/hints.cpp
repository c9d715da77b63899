// Holds wrong values against other references.
#include "runner/diagnose/hints.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace attncheck::inline runner {

bool fits(const FailedCall& call, const Case& c, const std::string& profile,
          const Evaluate& wrong) {
  const Numerics numerics = numerics_for(c, profile);
  const auto expected = wrong ? wrong(c, call.inputs, numerics, call.threads)
                              : operator_of(c).evaluate(c, call.inputs, numerics, call.threads);
  const Judgement judgement = judge(c, call.outputs, expected, numerics, call.threads);
  return judgement.findings.empty() &&
         std::ranges::all_of(judgement.tensors, [&](const TensorError& t) {
           return !t.weak || std::ranges::count(call.findings, t.name, &Finding::tensor) == 0;
         });
}

bool may_be_rounding(const Finding& finding) {
  return !finding.where.starts_with("a constant factor");
}

std::vector<std::string> word_hints(const std::vector<std::string>& mistakes,
                                    const std::string& profile,
                                    const std::vector<std::string>& looser) {
  if (!mistakes.empty()) return {"the result would be right for " + mistakes.front()};
  if (looser.empty()) return {};
  return {
      fmt::format("fails the profile {} but fits {}: if the kernel means to round so, declare that "
                  "or pass --profile {}",
                  profile, looser.front(), looser.front())};
}

}  // namespace attncheck::inline runner

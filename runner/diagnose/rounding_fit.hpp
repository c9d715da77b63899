// Decides whether a looser profile explains a kernel's errors. Learning and hints both ask.
#pragma once

#include "runner/diagnose/sample.hpp"

namespace attncheck::inline runner {

// Samples like that case, on inputs that tell the roundings apart: well-conditioned ones first.
std::vector<Sample> plan_samples(const Sampler& sampler, const Case& c, bool with_long_sums);
// Stops at a call that crashes or hangs, and leaves out those that do not run.
std::vector<Sample> take_samples(const Sampler& sampler, std::vector<Sample> planned);

// The kernel's own profile if every sample fits it, else the first candidate that explains them
// all. A profile explains nothing where it would pass zeros too, nor errors that are no noise.
std::optional<std::string> tightest_fit(const Sampler& sampler, const std::vector<Sample>& samples,
                                        const std::vector<std::string>& candidates);

Judgement judge_under(const std::string& profile, const Sample& sample, int threads);

}  // namespace attncheck::inline runner

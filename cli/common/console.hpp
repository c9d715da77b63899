// Cases and failures as they are printed.
#pragma once

#include "harness/kernel.hpp"
#include "runner/results/formatting.hpp"
#include "runner/results/summary.hpp"

namespace attncheck {

// To standard output at once, with control characters made harmless.
void print(const std::string& text);

// "  label   text", with any further lines of the text indented alike.
std::string field(const std::string& label, const std::string& text);

std::string verdict_word(Verdict verdict);
// As in "480 passed, 20 weak".
std::string format_tally(const Tally& tally);

enum class Detail { brief, full };
// Full with --verbose.
Detail asked_detail();

// `number` is its place among the faults of a verdict, from 1; 0: no verdict lists it.
std::string format_failure(const Kernel& kernel, const Failure& failure, size_t number = 0,
                           Detail detail = Detail::full);
// One case that did not fail, with the error of each tensor.
std::string format_result(const Kernel& kernel, const Result& result);
std::string format_tensors(const Result& result);

}  // namespace attncheck

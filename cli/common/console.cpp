// Cases and failures as they are printed.
#include "cli/common/console.hpp"

#include <fmt/core.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "cli/common/progress.hpp"
#include "fixtures/patterns.hpp"
#include "fixtures/text.hpp"
#include "runner/results/fault_words.hpp"
#include "runner/results/traceback.hpp"

namespace attncheck {
namespace {

constexpr size_t kCallsShown = 4;  // the reproducer has them all

// The keys in which the case that was found differs from the one that it was shrunk to.
std::string origin(const Failure& failure) {
  const auto kept = split(failure.result.c.line());
  auto words = split(failure.original.line());
  std::erase_if(
      words, [&](const auto& word) { return contains(kept, word) || word.starts_with("seed="); });
  return words.empty() ? "" : "      (shrunk from " + join(words, " ") + ")";
}

// What the input pattern in a case line stands for.
std::string describe_inputs(const Case& c) {
  if (!c.keys.contains("inputs")) return "";
  const Pattern& pattern = find_named(patterns(), "input pattern", c.text("inputs"));
  return fmt::format("{}: {}", pattern.name, pattern.summary);
}

}  // namespace

void print(const std::string& text) {
  const auto lock = hide_progress();
  std::fputs(printable(text).c_str(), stdout);
  std::fflush(stdout);
}

std::string field(const std::string& label, const std::string& text) {
  std::string lines;
  for (const auto& line : split(text, "\n")) {
    lines += fmt::format("  {:<15} {}\n", lines.empty() ? label : "", line);
  }
  return lines;
}

std::string format_tally(const Tally& tally) {
  std::string text = fmt::format("{} passed", tally.passed);
  for (const auto& [count, name] : {std::pair{tally.failed, "failed"},
                                    {tally.weak, "weak"},
                                    {tally.known, "known"},
                                    {tally.unsupported, "unsupported"},
                                    {tally.out_of_memory, "out of memory"}}) {
    if (count > 0) text += fmt::format(", {} {}", count, name);
  }
  return text;
}

std::string verdict_word(Verdict verdict) {
  return verdict == Verdict::passed   ? "PASS"
         : verdict == Verdict::failed ? "FAILED"
                                      : "NOT CHECKED";
}

Detail asked_detail() {
  return spdlog::should_log(spdlog::level::debug) ? Detail::full : Detail::brief;
}

std::string format_failure(const Kernel& kernel, const Failure& failure, size_t number,
                           Detail detail) {
  const Result& result = failure.result;
  std::string text = fmt::format("FAIL {}  {}  {}\n", kernel.name, result.property, kernel.place());
  if (number > 0) text += field(fmt::format("fault {}", number), describe_fault(failure));
  text += field("trigger", failure.trigger);
  text += field(failure.runs > 1 ? "smallest case" : "case", result.c.line() + origin(failure));
  text += field("inputs", describe_inputs(result.c));
  if (failure.after.size() > kCallsShown) {
    text += field("after", counted(std::ssize(failure.after), "call") + " in the same process");
  } else {
    for (const Case& earlier : failure.after) text += field("after", earlier.line());
  }
  for (const Finding& finding : result.findings) {
    text += field(finding.tensor.empty() ? to_string(finding.symptom) : finding.tensor,
                  detail == Detail::full ? finding.message : abridged(finding.message));
  }
  std::vector<std::string> where;
  const Finding& first = result.findings.front();
  if (!first.where.empty())
    where.push_back((result.findings.size() > 1 ? "in " + first.tensor + ", " : "") + first.where);
  for (const auto& change : failure.passing) where.push_back(change + " passes");
  text += field("where", join(where, "; "));
  if (failure.failed_runs < failure.runs) {
    text +=
        field("flaky", fmt::format("failed in {} of {} runs", failure.failed_runs, failure.runs));
  }
  if (!result.varied.empty())
    text += field("varied", join(result.varied, ", ") + " differed between reruns");
  for (const auto& hint : failure.hints) text += field("hint", hint);
  if (failure.cases > 1) text += field("seen in", counted(failure.cases, "case"));
  return text + field("reproduce", failure.reproduce) + "\n";
}

std::string format_tensors(const Result& result) {
  std::string text;
  for (const TensorError& t : result.tensors) {
    text += field(t.name,
                  fmt::format("{} of {} elements checked, max error {:.2g}, {:.2f} of the bound{}",
                              t.checked, t.elements, t.max_abs, t.share, t.weak ? " (weak)" : ""));
  }
  return text;
}

std::string format_result(const Kernel& kernel, const Result& result) {
  const char* word = result.outcome == Outcome::pass            ? (result.weak ? "WEAK" : "PASS")
                     : result.outcome == Outcome::out_of_memory ? "OUT OF MEMORY"
                                                                : "UNSUPPORTED";
  return fmt::format("{} {}  {}  {}\n", word, kernel.name, result.property, kernel.place()) +
         field("case", result.c.line()) + field("reason", result.reason) +
         field("no backward", result.backward_refusal) + format_tensors(result) +
         field("varied", join(result.varied, ", ")) +
         field("weak", result.weak ? "nothing was wrong, but a guess would have passed too" : "") +
         "\n";
}

}  // namespace attncheck

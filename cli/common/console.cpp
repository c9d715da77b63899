// Failures and verdicts as they are printed.
#include "cli/common/console.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/text.hpp"
#include "properties/property.hpp"

namespace attncheck {
namespace {

constexpr size_t kReasonsShown = 6;  // results.jsonl has them all, and whole
constexpr size_t kReasonLength = 160;
constexpr size_t kCallsShown = 4;  // the reproducer has them all

// The keys in which the case that was found differs from the one that it was shrunk to.
std::string origin(const Failure& failure) {
  const auto kept = split(failure.result.c.line());
  auto words = split(failure.original.line());
  std::erase_if(
      words, [&](const auto& word) { return contains(kept, word) || word.starts_with("seed="); });
  return words.empty() ? "" : "      (from " + join(words, " ") + ")";
}

std::string format_reasons(const std::string& label,
                           const std::map<std::string, int64_t>& reasons) {
  std::vector<std::pair<std::string, int64_t>> sorted(reasons.begin(), reasons.end());
  std::ranges::sort(sorted, {}, [](const auto& x) { return std::pair(-x.second, x.first); });
  std::vector<std::string> lines;
  for (const auto& [reason, count] : sorted) {
    if (lines.size() == kReasonsShown) {
      lines.push_back("and " + counted(std::ssize(sorted) - kReasonsShown, "other reason"));
      break;
    }
    lines.push_back(fmt::format("{} like: {}", counted(count, "case"),
                                reason.substr(0, reason.find('\n')).substr(0, kReasonLength)));
  }
  return field(label, join(lines, "\n"));
}

std::string format_shares(const Kernel& kernel, const Summary& summary) {
  std::vector<std::string> lines;
  for (const auto& [dtype, shares] : summary.shares) {
    std::string line(info(dtype).name);
    for (const auto& operand : kernel.op->signature.operands) {
      if (shares.contains(operand.name))
        line += fmt::format("   {} {:.2f}", operand.name, shares.at(operand.name));
    }
    lines.push_back(line);
  }
  if (!lines.empty())
    lines.push_back(fmt::format("tests over many elements {:.2f}", summary.systematic_share));
  return field("share of bound", join(lines, "\n"));
}

}  // namespace

void print(const std::string& text) {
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

std::string counted(int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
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

std::string format_finding(const Finding& finding) {
  return field(finding.tensor.empty() ? to_string(finding.symptom) : finding.tensor,
               finding.message);
}

std::string format_failure(const Kernel& kernel, const Failure& failure) {
  const Result& result = failure.result;
  std::string text = fmt::format("FAIL {}  {}  {}\n", kernel.name, result.property, kernel.place());
  text += field(failure.runs > 1 ? "smallest case" : "case", result.c.line() + origin(failure));
  if (failure.after.size() > kCallsShown) {
    text += field("after", counted(std::ssize(failure.after), "call") + " in the same process");
  } else {
    for (const Case& earlier : failure.after) text += field("after", earlier.line());
  }
  for (const Finding& finding : result.findings) text += format_finding(finding);
  std::vector<std::string> where;
  const Finding& first = result.findings.front();
  if (!first.where.empty())
    where.push_back((result.findings.size() > 1 ? "in " + first.tensor + ", " : "") + first.where);
  for (const auto& change : failure.passing) where.push_back(change + " passes");
  text += field("when", failure.trigger) + field("where", join(where, "; "));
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

std::string format_summary(const Kernel& kernel, const Summary& summary) {
  const Verdict verdict = summary.verdict();
  std::string text =
      fmt::format("{} {}  {}  {}{} in {:.1f} s\n", verdict_word(verdict), kernel.name,
                  kernel.place(), format_tally(summary.cases),
                  summary.backward_refusals.empty() ? "" : ", backward refused", summary.seconds);
  if (verdict == Verdict::unchecked) text += field("because", summary.gap());
  if (verdict == Verdict::failed) text += field("incomplete", join(summary.omissions, "\n"));
  if (verdict == Verdict::failed && !kernel.learned.empty())
    text += field("checked as", join(kernel.learned, ", ") + ", which it does not declare");
  for (const auto& [kind, alarm] : summary.alarms) text += field(kind, alarm);
  for (const auto& [kind, remark] : summary.remarks) text += field(kind, remark);
  text += field("covered", join(summary.coverage.describe(), "\n"));
  if (summary.shortened > 0) {
    text += field("shortened",
                  counted(summary.shortened, "case") +
                      ", for which the kernel is too slow; a longer --timeout allows more");
  }
  text += field("profile", kernel.profile);
  for (const Property& property : all_properties()) {
    const std::string name(property.name);
    if (summary.properties.contains(name))
      text += field(name, format_tally(summary.properties.at(name)));
    // "never varied" already speaks of an option that the kernel lacks.
    const bool lacked = name == "dropout" && !contains(kernel.options, name);
    if (contains(summary.inapplicable, name) && !lacked)
      text += field(name, "not checked: within the domain and --where, it has nothing to vary");
  }
  text += format_shares(kernel, summary);
  if (!summary.varied.empty()) {
    text += field("varied", join({summary.varied.begin(), summary.varied.end()}, ", ") +
                                " differed between reruns" +
                                (summary.cases.failed == 0 ? ", always within the bound" : ""));
  }
  if (summary.least_checked < 1) {
    text += field("sampled",
                  fmt::format("of the largest cases, {:.2g}% of the output rows were checked",
                              100 * summary.least_checked));
  }
  text += format_reasons("refused", summary.refusals) +
          format_reasons("no backward", summary.backward_refusals);
  if (verdict == Verdict::passed) text += field("never varied", join(summary.never_varied(), " "));
  return text + field("not checked", join(kernel.notes, "\n")) + "\n";
}

}  // namespace attncheck

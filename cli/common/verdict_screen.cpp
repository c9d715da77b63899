// Words a summary, the gravest first.
#include "cli/common/verdict_screen.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "fixtures/text.hpp"
#include "properties/property.hpp"
#include "runner/diagnose/trigger.hpp"
#include "runner/results/declaration.hpp"
#include "runner/results/fault_words.hpp"
#include "runner/results/traceback.hpp"

namespace attncheck {
namespace {

using Lines = std::vector<std::string>;

// results.jsonl has all reasons for refusals, and whole.
constexpr size_t kReasonsShown = 3;
constexpr size_t kReasonsShownInFull = 12;
constexpr size_t kReasonLength = 160;

// Numbered as their details are.
std::string format_faults(const Summary& summary) {
  Lines ordinary;
  Lines edges;
  int number = 0;
  for (const Failure& failure : summary.failures) {
    (rank_of(failure) < Rank::silent_at_edge ? ordinary : edges)
        .push_back(fmt::format("fault {}: {}", ++number, describe_fault(failure)));
  }
  return field("ordinary cases", join(ordinary, "\n")) + field("edge cases", join(edges, "\n"));
}

void add_reasons(Lines& lines, const char* what, const std::map<std::string, int64_t>& reasons,
                 Detail detail) {
  std::vector<std::pair<std::string, int64_t>> sorted(reasons.begin(), reasons.end());
  std::ranges::sort(sorted, {}, [](const auto& x) { return std::pair(-x.second, x.first); });
  const size_t most = detail == Detail::full ? kReasonsShownInFull : kReasonsShown;
  for (size_t i = 0; i < sorted.size(); ++i) {
    const auto& [reason, count] = sorted[i];
    if (i == most && sorted.size() > most + 1) {
      lines.push_back(fmt::format("and {} for {} other reasons", what, sorted.size() - most));
      break;
    }
    lines.push_back(fmt::format("{} in {}: {}", what, counted(count, "case"),
                                in_one_line(reason, kReasonLength)));
  }
}

std::string steered_round(const Summary& summary) {
  Lines numbers;
  for (size_t i = 0; i < summary.failures.size(); ++i) {
    if (const auto trigger = trigger_of(summary.failures[i]); !trigger || !trigger->empty())
      numbers.push_back(std::to_string(i + 1));
  }
  if (numbers.empty()) return "";
  return fmt::format(
      "bugs hidden behind fault{} {}: later cases mostly avoided a known fault, so run again after "
      "the fix",
      numbers.size() > 1 ? "s" : "", listed(numbers));
}

// Uncommon options are named only to a kernel that takes them.
std::string never_varied(const Kernel& kernel, const Summary& summary) {
  Lines keys = summary.never_varied();
  for (const Option& x : kernel.op->signature.options) {
    if (x.uncommon && !contains(kernel.options, x.name))
      std::erase(keys, x.name + "=" + x.choices[0]);
  }
  return join(keys, " ");
}

std::string idle_properties(const Kernel& kernel, const Summary& summary) {
  Lines names = summary.inapplicable;
  // "never varied" already speaks of an option that the kernel lacks.
  if (!contains(kernel.options, "dropout")) std::erase(names, "dropout");
  // No model in the table has this operator.
  if (!find_property("workloads").suits(kernel.op->signature)) std::erase(names, "workloads");
  if (names.empty()) return "";
  return fmt::format("the check{} named {}: the kernel's limits and --where allow no such case",
                     names.size() > 1 ? "s" : "", listed(names));
}

// For each tensor of a formula, where it had no bound that a guess would fail.
std::string format_unbounded(const Kernel& kernel, const Summary& summary) {
  constexpr size_t kPatternsShown = 4;
  Lines lines;
  for (const Operand& operand : kernel.op->signature.operands) {
    if (!summary.boundedness.contains(operand.name)) continue;
    const auto& [cases, too_large, weak] = summary.boundedness.at(operand.name);
    std::vector<std::pair<std::string, int64_t>> sorted(weak.begin(), weak.end());
    std::ranges::stable_sort(sorted, {}, [](const auto& x) { return -x.second; });
    int64_t count = too_large;
    Lines causes;
    for (const auto& [pattern, times] : sorted) {
      count += times;
      if (causes.size() < kPatternsShown) causes.push_back(fmt::format("{} {}", times, pattern));
    }
    if (sorted.size() > kPatternsShown) causes.emplace_back("others");
    if (too_large > 0) causes.push_back(fmt::format("{} too large or undefined", too_large));
    if (count == 0) continue;
    lines.push_back(fmt::format("{} in {} of {}: {}", operand.name, count, counted(cases, "case"),
                                join(causes, ", ")));
  }
  return field("not bounded", join(lines, "\n"));
}

std::string format_uncovered(const Kernel& kernel, const Summary& summary, Detail detail) {
  Lines lines{steered_round(summary)};
  add_reasons(lines, "refused", summary.refusals, detail);
  add_reasons(lines, "no backward pass", summary.backward_refusals, detail);
  if (summary.cases.weak > 0) {
    lines.push_back(counted(summary.cases.weak, "weak case") +
                    ": nothing was wrong, but the tolerance there would let a guess pass too");
  }
  if (summary.shortened > 0) {
    lines.push_back(counted(summary.shortened, "long case") +
                    ", shortened because the kernel is slow; a longer --timeout allows more");
  }
  if (summary.least_checked < 1) {
    lines.push_back(
        fmt::format("the largest cases were sampled: {:.2g}% of the output rows were checked",
                    100 * summary.least_checked));
  }
  lines.push_back(idle_properties(kernel, summary));
  if (kernel.device == "cuda" && !summary.properties.contains("graph"))
    lines.emplace_back("replays of a CUDA graph, which --property graph checks");
  lines.insert(lines.end(), kernel.notes.begin(), kernel.notes.end());
  return field("not covered", join(lines, "\n"));
}

std::string format_tables(const Kernel& kernel, const Summary& summary) {
  std::string text;
  for (const Property& property : all_properties()) {
    const std::string name(property.name);
    if (summary.properties.contains(name))
      text += field(name, format_tally(summary.properties.at(name)));
  }
  Lines lines;
  for (const auto& [dtype, shares] : summary.shares) {
    std::string& line = lines.emplace_back(info(dtype).name);
    for (const auto& operand : kernel.op->signature.operands) {
      if (shares.contains(operand.name))
        line += fmt::format("   {} {:.2f}", operand.name, shares.at(operand.name));
    }
  }
  if (!lines.empty())
    lines.push_back(fmt::format("tests over many elements {:.2f}", summary.systematic_share));
  return text + field("share of bound", join(lines, "\n")) +
         field("pairs left out", join(summary.coverage.pairs.missing(), "\n"));
}

}  // namespace

std::string format_gap(const Summary& summary) {
  if (summary.verdict() != Verdict::failed) return summary.gap();
  // Of shards, some may have failed while others asked for a declaration.
  Lines omissions = summary.omissions;
  std::erase_if(omissions, is_undeclared_gap);
  return join(omissions, "\n");
}

std::string format_summary(const Kernel& kernel, const Summary& summary, Detail detail) {
  const bool failed = summary.verdict() == Verdict::failed;
  std::string text =
      fmt::format("{} {}  {}  {}{} in {:.1f} s\n", verdict_word(summary.verdict()), kernel.name,
                  kernel.place(), format_tally(summary.cases),
                  summary.backward_refusals.empty() ? "" : ", backward refused", summary.seconds);
  text += format_faults(summary);
  for (const auto& [kind, alarm] : summary.alarms) text += field(kind, alarm);
  text += field(failed ? "incomplete" : "because", format_gap(summary));
  if (failed && !kernel.learned.empty())
    text += field("checked with", listed(kernel.learned) + ", which it does not declare");
  for (const auto& [kind, remark] : summary.remarks) text += field(kind, remark);
  if (kernel.profile != Kernel().profile || detail == Detail::full)
    text += field("profile", kernel.profile);
  text += field("covered", join(summary.coverage.describe(), "\n"));
  if (!summary.varied.empty()) {
    text += field("varied", join({summary.varied.begin(), summary.varied.end()}, ", ") +
                                " differed between reruns" +
                                (summary.cases.failed == 0 ? ", always within the bound" : ""));
  }
  if (!failed) text += field("never varied", never_varied(kernel, summary));
  text += format_unbounded(kernel, summary);
  text += format_uncovered(kernel, summary, detail);
  return text + (detail == Detail::full ? format_tables(kernel, summary) : "") + "\n";
}

}  // namespace attncheck

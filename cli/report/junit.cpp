// The report as JUnit XML: a suite for each kernel, with a test for its verdict, each property and
// each case that it was to be timed at.
#include <fmt/core.h>

#include "cli/common/verdict_screen.hpp"
#include "cli/report/sweeps.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// XML 1.0 has no way to write most control characters, U+FFFE or U+FFFF.
std::string escaped(const std::string& text) {
  std::string safe;
  for (const char c : printable(text)) {
    safe += std::string_view("<>&\"").find(c) == std::string_view::npos ? std::string(1, c)
                                                                        : fmt::format("&#{};", +c);
    if (safe.ends_with("\uFFFE") || safe.ends_with("\uFFFF")) safe.replace(safe.size() - 3, 3, "?");
  }
  return safe;
}

struct Test {
  std::string name;
  std::string problem;  // failure, error or skipped; empty: it passed
  std::string message;
  std::string details;
};

std::vector<Test> tests_of(const KernelReport& entry) {
  const Summary& summary = entry.summary;
  const Verdict verdict = summary.verdict();
  std::vector<Test> tests{{.name = "verdict",
                           .problem = verdict == Verdict::passed   ? ""
                                      : verdict == Verdict::failed ? "failure"
                                                                   : "error",
                           .message = verdict == Verdict::unchecked
                                          ? summary.gap()
                                          : format_tally(summary.cases) + timed_only_note(entry),
                           .details = format_summary(entry.kernel, summary, Detail::full)}};
  for (const auto& [kind, text] : summary.alarms)
    tests.push_back({kind, "failure", text.substr(0, text.find('\n')), text});
  for (const auto& [property, tally] : summary.properties) {
    std::string details;
    for (size_t i = 0; i < summary.failures.size(); ++i) {
      const Failure& failure = summary.failures[i];
      if (failure.result.property == property)
        details += format_failure(entry.kernel, failure, i + 1);
    }
    const char* problem = tally.failed > 0 ? "failure" : tally.passed == 0 ? "skipped" : "";
    tests.push_back({property, problem, format_tally(tally), details});
  }
  return tests;
}

Test test_of(const Sweep& sweep, const SweepRow& row) {
  const Measurement& m = row.measured->measurement;
  Test test{.name = "speed of " + row.name + " at " + m.c.line()};
  if (m.cell != Cell::timed) {
    test.problem = is_failure(m) && !row.measured->peer ? "failure" : "skipped";
    test.message = cell_words(m.cell) + ": " + m.reason;
    test.details = m.reproduce;
    return test;
  }
  const Row columns = sweep.columns();
  const Row cells = sweep.cells(row);
  Row figures;
  for (size_t i = kSweepTextColumns; i < cells.size(); ++i) {
    if (!cells[i].empty()) figures.push_back(columns[i] + " " + cells[i]);
  }
  if (const std::string warning = zeros_warning(m); !warning.empty()) figures.push_back(warning);
  test.message = join(figures, ", ");
  return test;
}

std::string suite(const std::string& name, double seconds, const std::vector<Test>& tests,
                  const std::string& output) {
  const auto count = [&](const char* kind) {
    return std::ranges::count(tests, kind, &Test::problem);
  };
  std::string text = fmt::format(
      R"(  <testsuite name="{}" tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}">)"
      "\n",
      escaped(name), tests.size(), count("failure"), count("error"), count("skipped"), seconds);
  for (const Test& test : tests) {
    text += fmt::format(R"(    <testcase classname="{}" name="{}">)", escaped(name),
                        escaped(test.name));
    text += test.problem.empty() ? fmt::format("<system-out>{}</system-out>", escaped(test.message))
                                 : fmt::format(R"(<{0} message="{1}">{2}</{0}>)", test.problem,
                                               escaped(test.message), escaped(test.details));
    text += "</testcase>\n";
  }
  if (!output.empty()) text += fmt::format("    <system-out>{}</system-out>\n", escaped(output));
  return text + "  </testsuite>\n";
}

}  // namespace

std::string to_junit(const Report& report) {
  std::string text =
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attncheck\">\n";
  std::vector<std::vector<Test>> tests(report.kernels.size());
  std::ranges::transform(report.kernels, tests.begin(), tests_of);
  for (const Sweep& sweep : sweeps(report)) {
    for (const SweepRow& row : sweep.rows)
      tests[row.measured->kernel].push_back(test_of(sweep, row));
  }
  for (size_t i = 0; i < tests.size(); ++i) {
    const KernelReport& entry = report.kernels[i];
    std::string tolerances = format_tolerances(entry);
    if (!tolerances.empty()) tolerances += kToleranceMeaning;
    text += suite(entry.kernel.name + " on " + entry.kernel.place(), entry.summary.seconds,
                  tests[i], tolerances);
  }
  const bool broke = std::ranges::count(report.remarks, "error", &Remark::kind) > 0;
  if (report.kernels.empty())
    text +=
        suite("attncheck", 0, {{"verdict", broke ? "error" : "skipped", report.headline()}}, "");
  return text + "</testsuites>\n";
}

}  // namespace attncheck

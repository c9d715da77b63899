// The report as Markdown, short enough for a pull request.
#include <fmt/core.h>

#include "cli/common/verdict_screen.hpp"
#include "cli/report/sweeps.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// More backticks than any run of them in the text, which therefore cannot close it.
std::string fence(const std::string& text, size_t least) {
  std::string ticks(least, '`');
  size_t run = 0;
  for (const char c : text) {
    run = c == '`' ? run + 1 : 0;
    if (run == ticks.size()) ticks += '`';
  }
  return ticks;
}

// A code span for a table's cell. Only there is a user's text safe from links and mentions too.
std::string code(const std::string& text) {
  std::string line;
  for (const char c : printable(text)) {
    // A backslash of the text's own would undo the one that keeps the bar from ending the cell.
    if (c == '|') line += line.ends_with('\\') ? " \\" : "\\";
    line += c == '\n' ? ' ' : c;
  }
  const std::string edge = line.find('`') == std::string::npos ? "" : " ";
  return fence(line, 1) + edge + line + edge + fence(line, 1);
}

std::string block(const std::string& text) {
  return fmt::format("{0}text\n{1}\n{0}\n\n", fence(text, 3),
                     printable(text.substr(0, text.find_last_not_of('\n') + 1)));
}

std::string line(const Row& row) { return "| " + join(row, " | ") + " |\n"; }

std::string verdicts(const Report& report) {
  if (report.kernels.empty()) return "";
  std::string text = "| kernel | device | verdict | cases |\n|---|---|---|---|\n";
  for (const KernelReport& entry : report.kernels) {
    const auto& [kernel, domain, summary, figures] = entry;
    text += line({code(kernel.name), code(kernel.place()),
                  "**" + verdict_word(summary.verdict()) + "**",
                  format_tally(summary.cases) + timed_only_note(entry)});
  }
  return text + "\n";
}

std::string findings(const KernelReport& entry) {
  const std::string screen = format_summary(entry.kernel, entry.summary, Detail::brief);
  // The table of verdicts has its first line.
  const std::string said = screen.substr(screen.find("\n  ") + 1);
  std::string text = said == screen ? "" : block(entry.kernel.name + "\n" + said);
  size_t number = 0;
  for (const Failure& failure : entry.summary.failures)
    text += block(format_failure(entry.kernel, failure, ++number));
  return text;
}

std::string tolerances(const KernelReport& entry) {
  const auto tables = tolerance_tables(entry);
  if (tables.empty()) return "";
  const ToleranceTable& table = tables[0];
  std::string text = fmt::format("{} on {}: {}.\n\n", code(entry.kernel.name),
                                 code(entry.kernel.place()), table.inputs.description);
  text += line(tolerance_columns()) + "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|\n";
  for (const Row& row : table.rows) text += line(row);
  text += "\n";
  for (const auto& [dtype, sizes] : table.sizes) text += "- " + dtype + " sizes: " + sizes + "\n";
  return text + "\n";
}

std::string speed(const Report& report) {
  std::string text;
  for (const Sweep& sweep : sweeps(report)) {
    Row rule(sweep.columns().size(), "--:");
    rule[kSweepTextColumns - 1] = "---";
    text += block(sweep.title) + line(sweep.columns()) + line(rule);
    for (const SweepRow& row : sweep.rows) {
      Row cells = sweep.cells(row);
      cells[kSweepTextColumns - 1] = code(row.name);
      text += line(cells);
    }
    const std::string notes = join(sweep.notes(), "\n");
    text += "\n" + (notes.empty() ? "" : block(notes));
  }
  return text.empty() ? "" : fmt::format("### Speed and memory\n\n{}\n\n{}", kSpeedMeaning, text);
}

}  // namespace

std::string to_markdown(const Report& report) {
  std::string text = fmt::format("## attncheck {}: {}\n\n{}", verdict_word(report.verdict()),
                                 report.headline() + timed_only_note(report), verdicts(report));
  for (const auto& [kind, remark] : report.remarks) text += block(field(kind, remark));
  std::string tables;
  for (const KernelReport& entry : report.kernels) {
    text += findings(entry);
    tables += tolerances(entry);
  }
  text += speed(report);
  if (!tables.empty()) {
    text += fmt::format(
        "<details><summary>Tolerances</summary>\n\n{} `{}` has every class of inputs.\n\n{}{}"
        "</details>\n\n",
        kToleranceMeaning, kCsvFile, block(kToleranceCall), tables);
  }
  return text + block(join(report.commands, "\n"));
}

}  // namespace attncheck

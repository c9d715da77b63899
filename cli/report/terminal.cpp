// The report for the terminal.
#include <fmt/core.h>

#include <algorithm>

#include "cli/common/verdict_screen.hpp"
#include "cli/report/sweeps.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// Of the tolerance table.
constexpr size_t kTextColumns = 2;
constexpr size_t kMeasuredColumn = 8;

// The first `left` columns are text. fmt pads by characters, so a cell counts them too.
std::string aligned(const std::vector<Row>& rows, size_t left = kTextColumns) {
  std::vector<int64_t> widths(rows[0].size());
  const auto starts_character = [](char c) { return (c & 0xC0) != 0x80; };
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::ranges::count_if(row[i], starts_character));
  }
  std::string text;
  for (const Row& row : rows) {
    text += "  ";
    for (size_t i = 0; i < row.size(); ++i) {
      text += i < left ? fmt::format("  {:<{}}", row[i], widths[i])
                       : fmt::format("  {:>{}}", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += "\n";
  }
  return text;
}

std::string speed(const Report& report) {
  std::string text;
  for (const Sweep& sweep : sweeps(report)) {
    std::vector<Row> rows{sweep.columns()};
    for (const SweepRow& row : sweep.rows) rows.push_back(sweep.cells(row));
    text += sweep.title + "\n" + aligned(rows, kSweepTextColumns) +
            field("notes", join(sweep.notes(), "\n")) + "\n";
  }
  return text;
}

// One line for each class of inputs and dtype, with the tensors across.
std::string other_atols(const KernelReport& entry, const std::vector<ToleranceTable>& tables) {
  Row head{"inputs", "dtype"};
  for (const auto& operand : entry.kernel.op->signature.operands) {
    if (!operand.is_input()) head.push_back(operand.name);
  }
  std::vector<Row> rows{head};
  for (size_t i = 1; i < tables.size(); ++i) {
    for (const Row& row : tables[i].rows) {
      if (rows.back()[0] != tables[i].inputs.name || rows.back()[1] != row[0]) {
        rows.push_back({tables[i].inputs.name, row[0]});
        rows.back().resize(head.size(), "-");
      }
      const auto column = std::find(head.begin() + kTextColumns, head.end(), row[1]);
      if (column != head.end()) rows.back()[column - head.begin()] = row[kMeasuredColumn];
    }
  }
  return rows.size() == 1 ? "" : "  measured atol for other inputs\n" + aligned(rows) + "\n";
}

}  // namespace

std::string format_tolerances(const KernelReport& entry) {
  const auto tables = tolerance_tables(entry);
  if (tables.empty()) return "";
  auto rows = tables[0].rows;
  rows.insert(rows.begin(), tolerance_columns());
  std::string text = "  tolerances for " + tables[0].inputs.description + "\n" + aligned(rows);
  for (const auto& [dtype, sizes] : tables[0].sizes)
    text += "    " + dtype + " sizes: " + sizes + "\n";
  return text + "\n" + other_atols(entry, tables);
}

std::string to_terminal(const Report& report) {
  std::string text;
  bool has_tolerances = false;
  for (const KernelReport& entry : report.kernels) {
    size_t number = 0;
    for (const Failure& failure : entry.summary.failures)
      text += format_failure(entry.kernel, failure, ++number);
    std::string summary = format_summary(entry.kernel, entry.summary, Detail::full);
    text += summary.insert(summary.find('\n'), timed_only_note(entry)) + format_tolerances(entry);
    has_tolerances |= !entry.figures.tolerances.empty();
  }
  if (has_tolerances) text += fmt::format("{}\n  {}\n\n", kToleranceMeaning, kToleranceCall);
  text += speed(report) + verdict_word(report.verdict()) + ": " + report.headline() +
          timed_only_note(report) + "\n";
  for (const auto& [kind, remark] : report.remarks) text += field(kind, remark);
  return text + field("next", report.kernels.empty()
                                  ? "run its command again, and read what that prints"
                                  : "");
}

}  // namespace attncheck

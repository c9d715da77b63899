// The report for the terminal, and the tolerance table as CSV.
#include "cli/report/tolerance_table.hpp"

#include <fmt/core.h>

#include "cli/common/console.hpp"
#include "cli/report/sweeps.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

constexpr size_t kTextColumns = 2;
constexpr size_t kMeasuredColumn = 8;
constexpr size_t kRecommendedColumn = 9;

std::string recommended_cell(const Tolerance& t) {
  const auto atol = t.recommendation.atol(t.atol);
  return std::holds_alternative<double>(atol) ? rounded_up(std::get<double>(atol))
                                              : std::get<const char*>(atol);
}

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
std::string other_atols(const KernelReport& entry, const std::vector<Table>& tables) {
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

// A spreadsheet runs a cell that starts like a formula, even in quotes.
std::string csv_text(const std::string& text) {
  std::string quoted = text.find_first_of("=+-@\t\r\n") == 0 ? "\"'" : "\"";
  for (const char c : printable(text)) quoted += c == '"' ? "\"\"" : std::string(1, c);
  return quoted + "\"";
}

}  // namespace

const Row& tolerance_columns() {
  static const Row columns{"dtype", "tensor",   "cases", "max_abs",       "max_rel",
                           "rms",   "max_ulps", "share", "measured_atol", "recommended_atol",
                           "rtol"};
  return columns;
}

Row tolerance_cells(const ToleranceKey& key, const Tolerance& tolerance) {
  const bool exists = tolerance.overflowed == 0;
  return {std::string(info(key.dtype).name),
          key.tensor,
          std::to_string(tolerance.cases),
          rounded_up(tolerance.max_abs),
          rounded_up(tolerance.max_rel),
          rounded_up(tolerance.rms),
          tolerance.max_ulps < 1000 ? fmt::format("{:.1f}", tolerance.max_ulps)
                                    : rounded_up(tolerance.max_ulps),
          fmt::format("{:.2f}", tolerance.share),
          exists ? rounded_up(tolerance.atol) : "overflow",
          exists ? recommended_cell(tolerance) : "overflow",
          exists ? rounded_up(tolerance.rtol) : "overflow"};
}

std::vector<Table> tolerance_tables(const KernelReport& entry) {
  std::vector<Table> tables;
  Tolerance all;
  for (const auto& [key, tolerance] : entry.figures.tolerances) {
    if (tables.empty() || tables.back().inputs != key.inputs)
      tables.push_back({.inputs = key.inputs});
    const std::string dtype(info(key.dtype).name);
    if (!tables.back().sizes.contains(dtype)) all = tolerance;
    for (auto& [name, range] : all.sizes) {
      const auto [least, most] = tolerance.sizes.at(name);
      range = {std::min(range.first, least), std::max(range.second, most)};
    }
    tables.back().rows.push_back(tolerance_cells(key, tolerance));
    tables.back().sizes[dtype] = describe_sizes(entry.kernel.op->signature, all);
  }
  return tables;
}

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
    for (const Failure& failure : entry.summary.failures)
      text += format_failure(entry.kernel, failure);
    std::string summary = format_summary(entry.kernel, entry.summary);
    text += summary.insert(summary.find('\n'), timed_only_note(entry)) + format_tolerances(entry);
    has_tolerances |= !entry.figures.tolerances.empty();
  }
  if (has_tolerances) text += fmt::format("{}\n  {}\n\n", kToleranceMeaning, kToleranceCall);
  text += speed(report) + verdict_word(report.verdict()) + ": " + report.headline() +
          timed_only_note(report) + "\n";
  for (const auto& [kind, remark] : report.remarks) text += field(kind, remark);
  return text;
}

std::string to_csv(const Report& report) {
  // Programs read these columns by their names and places, so a new one goes last.
  std::string text =
      "kernel,device,verdict,inputs,dtype,tensor,cases,max_abs,max_rel,rms,max_ulps,share,atol,"
      "rtol,"
      "sizes,recommended_atol\n";
  for (const auto& [kernel, domain, summary, figures] : report.kernels) {
    for (const auto& [key, tolerance] : figures.tolerances) {
      Row cells = tolerance_cells(key, tolerance);
      const std::string recommended = cells[kRecommendedColumn];
      cells.erase(cells.begin() + kRecommendedColumn);
      text += fmt::format("{},{},{},{},{},{},{}\n", csv_text(kernel.name), csv_text(kernel.place()),
                          verdict_word(summary.verdict()), key.inputs.name, join(cells, ","),
                          csv_text(describe_sizes(kernel.op->signature, tolerance)), recommended);
    }
  }
  return text;
}

}  // namespace attncheck

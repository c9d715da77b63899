// The cells of the tolerance table, and the table as CSV.
#include "cli/report/tolerance_table.hpp"

#include <fmt/core.h>

#include "cli/common/console.hpp"
#include "fixtures/text.hpp"
#include "runner/results/formatting.hpp"

namespace attncheck {
namespace {

constexpr size_t kRecommendedColumn = 9;
constexpr double kMostPlainUlps = 1000;  // more are shorter with an exponent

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
          tolerance.max_ulps < kMostPlainUlps ? fmt::format("{:.1f}", tolerance.max_ulps)
                                              : rounded_up(tolerance.max_ulps),
          fmt::format("{:.2f}", tolerance.share),
          exists ? rounded_up(tolerance.atol) : "overflow",
          exists ? tolerance.recommendation.atol(tolerance.atol) : "overflow",
          exists ? rounded_up(tolerance.rtol) : "overflow"};
}

std::vector<ToleranceTable> tolerance_tables(const KernelReport& entry) {
  std::vector<ToleranceTable> tables;
  SizeRanges sizes;  // over the rows of one dtype
  for (const auto& [key, tolerance] : entry.figures.tolerances) {
    if (tables.empty() || tables.back().inputs != key.inputs)
      tables.push_back({.inputs = key.inputs});
    const std::string dtype(info(key.dtype).name);
    if (!tables.back().sizes.contains(dtype)) sizes.clear();
    for (const auto& [name, range] : tolerance.sizes) {
      sizes[name].add(range.least);
      sizes[name].add(range.most);
    }
    tables.back().rows.push_back(tolerance_cells(key, tolerance));
    tables.back().sizes[dtype] = describe_sizes(entry.kernel.op->signature, sizes);
  }
  return tables;
}

std::string to_csv(const Report& report) {
  // Programs read these columns by their names and places, so a new one goes last.
  std::string text =
      "kernel,device,verdict,inputs,dtype,tensor,cases,max_abs,max_rel,rms,max_ulps,share,atol,"
      "rtol,sizes,recommended_atol\n";
  for (const auto& [kernel, domain, summary, figures] : report.kernels) {
    for (const auto& [key, tolerance] : figures.tolerances) {
      Row cells = tolerance_cells(key, tolerance);
      const std::string recommended = cells[kRecommendedColumn];
      cells.erase(cells.begin() + kRecommendedColumn);
      text +=
          fmt::format("{},{},{},{},{},{},{}\n", csv_text(kernel.name), csv_text(kernel.place()),
                      verdict_word(summary.verdict()), key.inputs.name, join(cells, ","),
                      csv_text(describe_sizes(kernel.op->signature, tolerance.sizes)), recommended);
    }
  }
  return text;
}

}  // namespace attncheck

// The tolerance table, as the cells that every format shows.
#pragma once

#include "cli/report/report.hpp"

namespace attncheck {

using Row = std::vector<std::string>;

// The tolerances of one class of inputs.
struct ToleranceTable {
  InputClass inputs;
  std::vector<Row> rows;                     // under tolerance_columns()
  std::map<std::string, std::string> sizes;  // of the cases behind each dtype's rows
};

const Row& tolerance_columns();
Row tolerance_cells(const ToleranceKey& key, const Tolerance& tolerance);
// Normal inputs come first.
std::vector<ToleranceTable> tolerance_tables(const KernelReport& entry);

// The leading table, and the measured atol of the others, as plain text. Empty where no case
// passed.
std::string format_tolerances(const KernelReport& entry);

// What a tolerance promises, and the call that it is made for.
inline constexpr const char* kToleranceMeaning =
    "Paste the recommended atol, with rtol. It comes from the error bounds, and is made to hold on "
    "fresh seeds of the same inputs and options, at the sizes listed. It needs five cases with one "
    "input pattern, scale and dtype, as from --where 'inputs=normal scale=default'. The measured "
    "atol is the least that passed these cases, and the other figures are their worst. All are "
    "against the fp64 reference of the same rounded inputs.";
inline constexpr const char* kToleranceCall =
    "torch.testing.assert_close(got.double(), want_fp64, atol=ATOL, rtol=RTOL)";

}  // namespace attncheck

// The tolerance table, as the cells that every format shows.
#pragma once

#include "cli/report/report.hpp"

namespace attncheck {

using Row = std::vector<std::string>;

// The tolerances of one class of inputs.
struct Table {
  InputClass inputs;
  std::vector<Row> rows;                     // under tolerance_columns()
  std::map<std::string, std::string> sizes;  // of the cases behind each dtype's rows
};

const Row& tolerance_columns();
// Normal inputs come first.
std::vector<Table> tolerance_tables(const KernelReport& entry);

// What a tolerance promises, and the call that it is made for.
inline constexpr const char* kToleranceMeaning =
    "Each figure is the worst over the cases that passed, against the fp64 reference of the same "
    "rounded inputs. rtol is the dtype's epsilon, and atol the least that passes beside it. Other "
    "inputs and sizes can need more.";
inline constexpr const char* kToleranceCall =
    "torch.testing.assert_close(got.double(), want_fp64, atol=ATOL, rtol=RTOL)";

}  // namespace attncheck

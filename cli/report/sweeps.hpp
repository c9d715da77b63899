// Measurements, sorted into sweeps over batch and length, as the cells that every format shows.
#pragma once

#include "cli/report/tolerance_table.hpp"

namespace attncheck {

struct SweepRow {
  int64_t batch;
  int64_t length;    // the greatest of the case's token dimensions
  size_t series;     // the kernel's place in the report; past those, a peer or a further run
  std::string name;  // of the series
  const Measured* measured;
};

// Cases that differ only in their batch and their length.
struct Sweep {
  std::string title;           // what their lines have in common
  std::vector<SweepRow> rows;  // by batch, length and series
  bool has_backward = false;

  // batch, length, kernel, five figures for each pass, and the share that was compared.
  [[nodiscard]] Row columns() const;
  // A word such as "out of memory" stands for a pass that was not timed, and empty cells follow it.
  [[nodiscard]] Row cells(const SweepRow& row) const;
  // Why cells were not timed, and what else a reader of the figures must know.
  [[nodiscard]] std::vector<std::string> notes() const;
};

// They point into the report.
std::vector<Sweep> sweeps(const Report& report);

inline constexpr size_t kSweepTextColumns = 3;
inline constexpr const char* kSpeedMeaning =
    "A kernel is timed only at a case that it has passed. Each time is a median, beside half the "
    "distance between the quartiles. Peak memory includes the call's tensors. The last column is "
    "the share of the output that was held against the reference.";

// What to add to a verdict that rests on timed cases alone, as that of `bench` does. Else empty.
std::string timed_only_note(const KernelReport& entry);
std::string timed_only_note(const Report& report);

// As in "out of memory".
std::string cell_words(Cell cell);
// Empty where sampling left little of the upstream gradient 0.
std::string zeros_warning(const Measurement& m);

}  // namespace attncheck

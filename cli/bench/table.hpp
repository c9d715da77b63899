// Prints the cells of one series as they come.
#pragma once

#include <deque>

#include "cli/bench/sweep.hpp"
#include "cli/report/sweeps.hpp"

namespace attncheck {

class SpeedTable {
 public:
  // Prints the heading.
  SpeedTable(const Series& series, const std::vector<const Kernel*>& kernels);

  // One measurement for each kernel. Ratios are to the first.
  void print_point(const Series::Point& point, const std::vector<Measurement>& measurements);
  void print_notes() const;

 private:
  // The report's columns, with a ratio for each pass.
  void print_row(const Row& cells, const Row& ratios) const;

  Sweep sweep_;
  std::deque<Measured> measured_;
  size_t name_width_ = 0;
  bool has_ratios_;
};

}  // namespace attncheck

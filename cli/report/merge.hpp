// What the two halves of merging share. `read_report` of report.hpp is the way in.
#pragma once

#include <algorithm>

#include "cli/report/report.hpp"

namespace attncheck {

// What one folder holds of one kernel.
struct FolderPart {
  std::string folder;
  size_t kernel;     // its place in the report
  std::string plan;  // equal where the same cases were asked of the same kernel
  RunInfo run;
  Ending ending;
  int64_t lines = 0;        // of results and measurements
  int64_t fresh_lines = 0;  // those that no earlier folder had
  std::vector<Result> failed;
  std::vector<Failure> failures;

  // The lines that run.json says that there are.
  [[nodiscard]] int64_t due() const { return ending.results + ending.measurements; }
  [[nodiscard]] bool complete() const { return !ending.is_unfinished() && lines >= due(); }
};

// One for each cause and the gravest first, of the kernel that has the place `index` in the report.
std::vector<Failure> distinct_failures(const std::vector<FolderPart>& parts, size_t index,
                                       const Kernel& kernel);

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::find(list.begin(), list.end(), item) == list.end()) list.push_back(item);
}

}  // namespace attncheck

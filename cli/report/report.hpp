// The merged results of runs, and the forms in which they are shown. docs/reports.md is the manual.
#pragma once

#include <functional>
#include <stdexcept>

#include "cli/report/figures.hpp"
#include "runner/results/results_file.hpp"
#include "runner/timing/measurement.hpp"

namespace attncheck {

// One kernel on one device.
struct KernelReport {
  Kernel kernel;
  std::string domain;
  Summary summary;  // its failures include the first ones that a run did not shrink
  Figures figures;
};

struct Measured {
  size_t kernel;  // its place in the report
  bool peer;      // it is of what that kernel was compared with
  std::string folder;
  Measurement measurement;
};

struct Report {
  std::vector<std::string> commands;
  std::vector<Remark> remarks;
  std::vector<KernelReport> kernels;
  std::vector<Measured> measurements;

  [[nodiscard]] Verdict verdict() const;
  // As in "1 of 3 kernels failed".
  [[nodiscard]] std::string headline() const;
};

// Throws UsageError, with the file and line of what is broken.
Report read_report(const std::vector<std::string>& folders);

std::string to_terminal(const Report& report);
std::string to_markdown(const Report& report);
std::string to_csv(const Report& report);
std::string to_junit(const Report& report);
std::string to_html(const Report& report);
std::string to_json(const Report& report);

// Ends a run: puts its reports beside its results. Does nothing for a run that has no folder.
void write_reports(ResultsFolder& folder);

// An error that came after a kernel had failed. The failure decides the exit status.
struct ErrorAfterFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Does a part of a run. If that throws, the reports are written first, with the error as a remark.
void report_on_error(ResultsFolder& folder, const std::function<void()>& part);

}  // namespace attncheck

// Writes a run's folder, and reads it, finished or not. docs/results.md gives the formats.
#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <functional>

#include "fixtures/errors.hpp"
#include "runner/results/records.hpp"
#include "runner/results/write_file.hpp"

namespace attncheck::inline runner {

inline constexpr const char* kRunFile = "run.json";
inline constexpr const char* kResultsFile = "results.jsonl";
inline constexpr const char* kMeasurementsFile = "measurements.jsonl";

// What is made from a folder's results when its run ends.
inline constexpr const char* kJunitFile = "junit.xml";
inline constexpr const char* kPageFile = "report.html";
inline constexpr const char* kMarkdownFile = "report.md";
inline constexpr const char* kCsvFile = "tolerances.csv";
inline constexpr std::array kReportFiles{kJunitFile, kMarkdownFile, kPageFile, kCsvFile};

// The .jsonl files get each line as it comes, so that a killed run loses nothing; run.json is
// replaced whenever a kernel ends. With an empty path, nothing is written.
class ResultsFolder {
 public:
  // The folder must exist and hold no results, as cli/common/out_folder.hpp leaves it.
  ResultsFolder(std::filesystem::path folder, RunInfo info, std::vector<Kernel> kernels);

  // Makes the files, if nothing has yet.
  void open();
  void add(const Result& result);
  void add(const Failure& failure);
  void add(const Measurement& measurement);
  // Of what `kernel` was compared with. It is shown beside it, and has no part in its verdict.
  void add_peer(const Kernel& kernel, const Measurement& measurement);
  void finish(const Kernel& kernel, const Summary& summary);
  // Records why the run ends early. The kernels that have not finished stay `unfinished`.
  void abandon(const std::string& cause);
  [[nodiscard]] bool is_open() const { return results_.is_open(); }
  // Whether it was given one, even with an empty path.
  [[nodiscard]] bool has_failure() const { return has_failure_; }
  [[nodiscard]] const std::filesystem::path& path() const { return folder_; }

 private:
  void append(std::ofstream& file, const char* name, const nlohmann::ordered_json& line);
  void write_run();

  std::filesystem::path folder_;
  RunInfo info_;
  std::vector<Kernel> kernels_;
  std::map<std::string, Ending> endings_;  // by the kernel's name
  std::set<std::string> failed_;           // the kernels of which a failing case is written
  std::ofstream results_;
  std::ofstream measurements_;
  bool has_failure_ = false;
};

UsageError folder_in_use(const std::filesystem::path& folder);

// These throw UsageError, with the file and the line of what is broken. The second gives `take`
// each line of the two .jsonl files, and a UsageError from `take` gets that line's place too.
RunRecord read_run(const std::filesystem::path& folder);
void read_records(const std::filesystem::path& folder, const RunRecord& run,
                  const std::function<void(const LineRecord&)>& take);

}  // namespace attncheck::inline runner

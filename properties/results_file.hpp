// Writes a run's folder. docs/results.md gives the formats.
#pragma once

#include <filesystem>
#include <fstream>

#include "properties/kernel.hpp"
#include "properties/summary.hpp"

namespace attncheck {

inline constexpr int kResultsFormat = 1;

struct RunInfo {
  std::string command;
  std::string version;  // of attncheck
  uint64_t seed = 0;
  int64_t shard = 0;
  int64_t shards = 1;
};

// results.jsonl gets each line as it comes, so that a killed run loses nothing; run.json is
// replaced whenever a kernel ends. With an empty path, nothing is written.
class ResultsFolder {
 public:
  // Replaces an earlier run's files, though not before there is something to write.
  ResultsFolder(std::filesystem::path folder, RunInfo info, std::vector<Kernel> kernels);

  void add(const Result& result);
  void add(const Failure& failure);
  void finish(const Kernel& kernel, const Summary& summary);

 private:
  void append(const std::string& line);
  void open();
  void write_run();

  std::filesystem::path folder_;
  RunInfo info_;
  std::vector<Kernel> kernels_;
  std::map<std::string, Summary> finished_;
  std::ofstream results_;
};

// Replaces the file in one step. Throws UsageError.
void write_atomically(const std::filesystem::path& path, const std::string& text);

}  // namespace attncheck

// Makes one report of the folders that were read: whole runs, shards, retries and copies.
#pragma once

#include <algorithm>

#include "cli/report/report.hpp"

namespace attncheck {

// What one folder holds of one kernel.
struct FolderPart {
  std::string folder;
  size_t kernel;     // its place in the report
  std::string plan;  // equal where the same cases were asked of the same kernel
  std::string command;
  int64_t shard;  // from 1
  int64_t shards;
  std::string verdict;
  std::string gap;
  Asked asked;       // of a shard
  int64_t recorded;  // how many results and measurements run.json says that there are
  double seconds;
  int64_t results = 0;
  int64_t fresh = 0;  // those that no earlier folder had
  std::vector<Result> failed;
  std::vector<Failure> failures;

  [[nodiscard]] bool complete() const { return verdict != "unfinished" && results >= recorded; }
};

// The results of all shards of a run, by its plan and their number.
using Wholes = std::map<std::pair<std::string, int64_t>, Summary>;

// Gives the report's kernels, which hold the results already, their failures and their gaps.
void merge(const std::vector<FolderPart>& parts, Wholes wholes, Report& report);

template <class T>
void add_once(std::vector<T>& list, const T& item) {
  if (std::find(list.begin(), list.end(), item) == list.end()) list.push_back(item);
}

}  // namespace attncheck

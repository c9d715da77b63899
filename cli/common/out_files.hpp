// Recognises the files that attncheck has written into a folder, in this release or an earlier one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace attncheck {

// What a folder's run.json says.
struct StoredRun {
  std::string command_line;
  std::string shard;  // as in "1/1"
  std::vector<std::string> kernels;
};

// Nothing if the folder has no run.json, or one that is not attncheck's.
std::optional<StoredRun> stored_run(const std::filesystem::path& folder);

// They throw UsageError, naming a file that attncheck would replace but did not write. The first
// looks only at the reports, and the second at all files of a run.
void require_own_reports(const std::filesystem::path& folder);
void require_own_files(const std::filesystem::path& folder);

}  // namespace attncheck

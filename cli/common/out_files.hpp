// Recognises the files that attncheck has written into a folder, in this release or an earlier one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace attncheck {

// The file that marks a campaign's folder. It holds the flags of the campaign.
inline constexpr const char* kCampaignMark = ".campaign";

// What a folder's run.json says.
struct StoredRun {
  std::string command_line;
  std::string shard;  // as in "1/1"
  std::vector<std::string> kernels;
};

// Nothing if the folder has no run.json, or one that is not attncheck's.
std::optional<StoredRun> stored_run(const std::filesystem::path& folder);

// The subfolders shard-1, shard-2 and so on.
std::vector<std::filesystem::path> shard_folders(const std::filesystem::path& folder);
// Whether it holds a file under the name of one of a run's results.
bool holds_results(const std::filesystem::path& folder);
// Whether a campaign has written those results, if there are any.
bool is_campaigns_shard(const std::filesystem::path& shard);

// They throw UsageError, naming a file that attncheck would replace but did not write. The first
// looks only at the reports, and the second at all files of a run.
void require_own_reports(const std::filesystem::path& folder);
void require_own_files(const std::filesystem::path& folder);

}  // namespace attncheck

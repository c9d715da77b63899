// attncheck campaign-folder: holds the --out of a campaign while Python puts the shards there.
//
// An earlier campaign moves to earlier/N before the new one starts, so its pass cannot stand for
// the new one. It is deleted once the same campaign has run again with no shard missing.
//
// This command prints one line when the folder is ready: news for the user, or an empty one. Then
// it waits for the line "whole" or "partial", and does what `report` does.
#include <unistd.h>

#include <iostream>

#include "cli/commands.hpp"
#include "cli/common/console.hpp"
#include "cli/common/earlier_runs.hpp"
#include "cli/common/out_files.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "runner/results/formatting.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

void require_only_campaigns(const fs::path& folder) {
  const auto refuse_if = [](bool in_the_way, const fs::path& path) {
    if (in_the_way && fs::exists(fs::symlink_status(path)))
      throw UsageError(path.string() + " is not a campaign's: give another folder");
  };
  const bool marked = fs::exists(folder / kCampaignMark);
  refuse_if(true, folder / kRunFile);
  for (const fs::path& shard : shard_folders(folder))
    refuse_if(!marked || !is_campaigns_shard(shard), shard);
  for (const char* name : kReportFiles) refuse_if(!marked, folder / name);
}

// Returns the news.
std::string move_aside(const fs::path& folder) {
  for (const char* name : kReportFiles) fs::remove(folder / name);
  const std::vector<fs::path> shards = shard_folders(folder);
  if (std::ranges::none_of(shards, holds_results)) return "";
  const fs::path kept = new_earlier_folder(folder);
  fs::copy_file(folder / kCampaignMark, kept / kCampaignMark);
  for (const fs::path& shard : shards) {
    if (holds_results(shard)) move_run(shard, kept / shard.filename());
    rmdir(shard.c_str());  // what the user has put there stays
  }
  return "the earlier campaign has moved to " + kept.string();
}

void delete_repeated(const fs::path& folder, const std::string& flags) {
  for (const fs::path& kept : earlier_folders(folder)) {
    if (!is_same_command(read_bytes(kept / kCampaignMark), flags)) continue;
    const std::vector<fs::path> shards = shard_folders(kept);
    if (!std::ranges::all_of(shards, is_campaigns_shard)) continue;
    std::ranges::for_each(shards, delete_run);
    fs::remove(kept / kCampaignMark);
    remove_empty(kept);
  }
}

}  // namespace

int run_campaign_folder(CampaignArguments& arguments, const std::string& command_line) {
  const fs::path folder = arguments.out;
  const std::string flags = shell_line(arguments.verify_flags);
  require_only_campaigns(folder);
  const std::string news = move_aside(folder);
  write_atomically(folder / kCampaignMark, flags);
  print(news + "\n");

  std::string ending;
  if (!std::getline(std::cin, ending)) return static_cast<int>(Verdict::unchecked);
  ReportArguments report{.folders = {arguments.out}, .out = arguments.out};
  const int status = run_report(report, command_line);
  if (ending == "whole") delete_repeated(folder, flags);
  return status;
}

}  // namespace attncheck

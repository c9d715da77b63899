// Knows each of attncheck's files by its content, which survives copying and needs no list.
#include "cli/common/out_files.hpp"

#include <fmt/core.h>

#include <regex>

#include "fixtures/files/read_json.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "fixtures/text.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// Enough of a file's start to hold the title of the HTML page.
constexpr int64_t kBytesLookedAt = 1024;

// A file that is missing is in nobody's way. attncheck writes no links.
template <class Test>
void require_own(const fs::path& path, Test is_own) {
  std::error_code not_there;
  const fs::file_status status = fs::symlink_status(path, not_there);
  if (!fs::exists(status) || (fs::is_regular_file(status) && is_own())) return;
  throw UsageError(
      fmt::format("--out would replace {}, which is not as attncheck wrote it: move that file, or "
                  "give another folder",
                  path.string()));
}

bool starts_like(const fs::path& path, const char* pattern) {
  const int64_t size = fs::file_size(path);
  return std::regex_search(read_bytes(path, 0, std::min(size, kBytesLookedAt)), std::regex(pattern),
                           std::regex_constants::match_continuous);
}

// report.md ends with the command in a code block, unless somebody has added notes.
bool ends_with_code_block(const fs::path& path) {
  const int64_t size = fs::file_size(path);
  const int64_t count = std::min(size, kBytesLookedAt);
  const auto words = split(read_bytes(path, size - count, count));
  return !words.empty() && words.back().ends_with("```");
}

}  // namespace

std::optional<StoredRun> stored_run(const fs::path& folder) try {
  if (!fs::is_regular_file(folder / kRunFile)) return std::nullopt;
  const nlohmann::json run = parse_json(join(read_lines(folder / kRunFile), "\n"));
  StoredRun stored{
      .command_line = run.at("command"),
      .shard = fmt::format("{}/{}", int64_t(run.at("shard")), int64_t(run.at("shards")))};
  for (const auto& kernel : run.at("kernels")) stored.kernels.push_back(kernel.at("name"));
  return stored.command_line.starts_with("attncheck ") ? std::optional(stored) : std::nullopt;
} catch (const std::exception&) {
  return std::nullopt;
}

std::vector<fs::path> shard_folders(const fs::path& folder) {
  std::vector<fs::path> shards;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    if (name.starts_with("shard-") && parse_integer(name.substr(name.find('-') + 1)))
      shards.push_back(path);
  }
  return shards;
}

bool holds_results(const fs::path& folder) {
  return fs::exists(fs::symlink_status(folder / kRunFile)) ||
         fs::exists(fs::symlink_status(folder / kResultsFile));
}

// A campaign's shard has run in a temporary folder, which its command names.
bool is_campaigns_shard(const fs::path& shard) {
  if (!holds_results(shard)) return fs::is_directory(shard);
  const std::regex start(R"(^attncheck verify '?--out=.*/attncheck-\w+'? '?--shard=)");
  const auto run = stored_run(shard);
  return run && std::regex_search(run->command_line.substr(0, kBytesLookedAt), start);
}

void require_own_reports(const fs::path& folder) {
  const auto require_start = [&](const char* name, const char* pattern) {
    require_own(folder / name, [&] { return starts_like(folder / name, pattern); });
  };
  require_start(kMarkdownFile, "## attncheck [A-Z ]+: ");
  require_own(folder / kMarkdownFile, [&] { return ends_with_code_block(folder / kMarkdownFile); });
  require_start(kJunitFile, R"(<\?xml .*\r?\n<testsuites name="attncheck")");
  require_start(kPageFile, R"(<!doctype html>[\s\S]*<title>attncheck [A-Z ]+: )");
  require_start(kCsvFile, "kernel,device,verdict,inputs,");
}

void require_own_files(const fs::path& folder) {
  require_own_reports(folder);
  const bool has_run = stored_run(folder).has_value();
  require_own(folder / kRunFile, [&] { return has_run; });
  for (const fs::path& lines : {folder / kResultsFile, folder / kMeasurementsFile}) {
    require_own(lines, [&] {
      return fs::is_empty(lines) || (has_run && starts_like(lines, R"(\{"format":\d+,"kernel":)"));
    });
  }
}

}  // namespace attncheck

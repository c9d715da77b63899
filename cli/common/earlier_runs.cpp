// Moves runs to earlier/N, and deletes them there.
#include "cli/common/earlier_runs.hpp"

#include <unistd.h>

#include "cli/common/out_files.hpp"
#include "fixtures/text.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

constexpr std::array kRunFiles{kMeasurementsFile, kResultsFile, kRunFile};

// The words of a command line, without those that change when a program repeats the command: the
// temporary folder of a Python closure, and the seed and base revision that CI gives to each gate.
Strings lasting_words(const std::string& command_line) {
  Strings kept;
  const Strings words = split(command_line, " ='");
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (i > 1 && words[1] == "gate" && contains({"--seed", "--changed-since"}, words[i - 1]))
      continue;
    const bool temporary = word.ends_with(".pickle") && word.find("/attncheck-") != word.npos;
    kept.push_back(temporary ? fs::path(word).filename().string() : word);
  }
  return kept;
}

}  // namespace

fs::path new_earlier_folder(const fs::path& folder) {
  for (int number = 1;; ++number) {
    fs::path kept = folder / kEarlierFolder / std::to_string(number);
    if (fs::exists(fs::symlink_status(kept))) continue;
    make_folder(kept);
    return kept;
  }
}

std::vector<fs::path> earlier_folders(const fs::path& folder) {
  std::vector<fs::path> all;
  std::error_code not_there;
  for (const fs::path& kept : fs::directory_iterator(folder / kEarlierFolder, not_there)) {
    if (parse_integer(kept.filename().string()) && !fs::is_symlink(kept)) all.push_back(kept);
  }
  return all;
}

void move_run(const fs::path& from, const fs::path& to) {
  make_folder(to);
  for (const char* name : kRunFiles) {
    if (fs::exists(from / name)) fs::rename(from / name, to / name);
  }
}

void delete_run(const fs::path& kept) {
  try {
    require_own_files(kept);
  } catch (const UsageError&) {
    return;  // the user has worked in it
  }
  for (const char* name : kReportFiles) fs::remove(kept / name);
  for (const char* name : kRunFiles) fs::remove(kept / name);
  remove_empty(kept);
}

void remove_empty(const fs::path& kept) {
  rmdir(kept.c_str());
  rmdir(kept.parent_path().c_str());
}

bool is_same_command(const std::string& a, const std::string& b) {
  return lasting_words(a) == lasting_words(b);
}

}  // namespace attncheck

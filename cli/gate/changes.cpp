// Asks git what has changed, and picks the kernels that are not known to be untouched by it.
#include "cli/gate/changes.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include "cli/common/earlier_runs.hpp"
#include "cli/gate/sources.hpp"
#include "cli/gate/unseen_by_git.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "fixtures/text.hpp"
#include "harness/process.hpp"
#include "runner/results/results_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

// Git may wait for a password, which nobody can type. Without its answer, every kernel runs.
constexpr double kMostGitSeconds = 300;

// What git prints. Nothing where it fails, or is not installed.
std::optional<std::string> git(Strings words) try {
  words.insert(words.begin(), "git");
  const Fd printed(memfd_create("attncheck-git", MFD_CLOEXEC), "memfd_create");
  if (Process(words, &printed).stop(kMostGitSeconds) != 0) return std::nullopt;
  return read_bytes(fmt::format("/proc/self/fd/{}", printed.get()));
} catch (const EnvironmentError&) {
  return std::nullopt;
}

Strings paths(const std::string& listing) { return split(listing, std::string_view("\0", 1)); }

bool is_inert(const fs::path& file) {
  return contains({".md", ".rst", ".png", ".jpg", ".gif", ".svg", ".pdf", ".pyc"},
                  file.extension().string()) ||
         contains({"LICENSE", ".clang-format", ".clang-tidy"}, file.filename().string());
}

// Of this run or an earlier one in the folder.
bool is_result(const fs::path& file, const fs::path& out) {
  const fs::path folder = fs::relative(file.parent_path(), fs::absolute(out));
  return (folder == "." || folder.parent_path() == kEarlierFolder) &&
         contains({kRunFile, kResultsFile, kMeasurementsFile, kJunitFile, kPageFile, kCsvFile},
                  file.filename().string());
}

Picked all(const Strings& names, const std::string& doubt) {
  return {.names = names, .account = "every kernel runs, because " + doubt};
}

Picked pick(const std::vector<Kernel>& kernels, const Baseline& baseline,
            const Repository& repository, const Strings& changed) {
  const Strings names = names_of(kernels);
  std::vector<Sources> sources;
  for (const auto& name : names) sources.push_back(find_sources(name, repository));
  for (const auto& file : changed) {
    if (std::ranges::none_of(sources, [&](const Sources& s) { return s.files.contains(file); }))
      return all(names, file + " changed, and it is not known what depends on it");
  }
  Picked picked;
  for (size_t i = 0; i < names.size(); ++i) {
    std::string cause;
    for (const auto& file : changed) {
      if (sources[i].files.contains(file)) {
        cause = file + " changed";
        break;
      }
      if (!sources[i].doubt.empty()) cause = sources[i].doubt;
      if (sources[i].python && !file.ends_with(".py"))
        cause = "it may import an extension built from " + file;
    }
    if (cause.empty()) cause = unseen_part(kernels[i], sources[i], repository, baseline);
    if (!cause.empty()) picked.names.push_back(names[i]);
    picked.account +=
        names[i] + (cause.empty() ? " is untouched, and does not run" : " runs, because " + cause) +
        "\n";
  }
  picked.account.resize(picked.account.find_last_not_of('\n') + 1);
  return picked;
}

}  // namespace

Picked pick_changed(const std::vector<Kernel>& kernels, const Baseline& baseline,
                    const std::string& revision, const fs::path& out) {
  const Strings names = names_of(kernels);
  const auto top = git({"rev-parse", "--show-toplevel"});
  if (!top) return all(names, "git finds no repository here");
  const std::string root = top->substr(0, top->size() - 1);
  const auto differing =
      git({"-C", root, "diff", "--name-only", "--no-renames", "--ignore-submodules=none", "-z",
           "--end-of-options", revision, "--"});
  const auto untracked = git({"-C", root, "ls-files", "-z", "--others", "--exclude-standard"});
  const auto tracked = git({"-C", root, "ls-files", "-z", "-v"});
  if (!differing || !untracked || !tracked)
    return all(names,
               fmt::format("git does not know the revision '{}' (a shallow clone?)", revision));

  Strings changed = paths(*differing + *untracked);
  Strings files = changed;
  std::set<std::string> watched;
  for (const auto& entry : paths(*tracked)) {
    // Any tag but H marks a file whose changes git was told to overlook, or one in conflict.
    files.push_back(entry.substr(2));
    if (entry[0] == 'H') watched.insert(files.back());
  }
  std::erase_if(changed, [&](const auto& file) {
    return is_inert(file) || (!out.empty() && is_result(fs::path(root) / file, out));
  });
  Repository repository(root, files);
  repository.watched = std::move(watched);
  return pick(kernels, baseline, repository, changed);
}

}  // namespace attncheck

// Asks git what has changed, and picks the kernels that are not known to be untouched by it.
#include "cli/gate/changes.hpp"

#include <fmt/core.h>

#include <array>
#include <cstdio>

#include "cli/gate/sources.hpp"
#include "fixtures/text.hpp"
#include "properties/results_file.hpp"
#include "properties/wording.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

// Nothing where git fails.
std::optional<std::string> git(const Strings& arguments) {
  // NOLINTNEXTLINE(bugprone-command-processor): each word is quoted
  FILE* pipe = popen(("git " + shell_line(arguments) + " 2>/dev/null").c_str(), "r");
  if (!pipe) return std::nullopt;
  std::string output;
  std::array<char, 1 << 16> buffer;
  while (!std::feof(pipe) && !std::ferror(pipe))
    output.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), pipe));
  return pclose(pipe) == 0 ? std::optional(output) : std::nullopt;
}

Strings paths(const std::string& listing) { return split(listing, std::string_view("\0", 1)); }

bool is_inert(const fs::path& file) {
  return contains({".md", ".rst", ".png", ".jpg", ".gif", ".svg", ".pdf", ".pyc"},
                  file.extension().string()) ||
         contains({"LICENSE", ".clang-format", ".clang-tidy"}, file.filename().string());
}

Picked all(const Strings& names, const std::string& doubt) {
  return {.names = names, .account = "every kernel runs, because " + doubt};
}

Picked pick(const Strings& names, const Repository& repository, const Strings& changed) {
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
    if (!cause.empty()) picked.names.push_back(names[i]);
    picked.account +=
        names[i] + (cause.empty() ? " is untouched, and does not run" : " runs, because " + cause) +
        "\n";
  }
  picked.account.resize(picked.account.find_last_not_of('\n') + 1);
  return picked;
}

}  // namespace

Picked pick_changed(const Strings& names, const std::string& revision, const fs::path& out) {
  const auto top = git({"rev-parse", "--show-toplevel"});
  if (!top) return all(names, "git finds no repository here");
  const std::string root = top->substr(0, top->size() - 1);
  const auto differing = git({"-C", root, "diff", "--name-only", "--no-renames", "-z",
                              "--end-of-options", revision, "--"});
  const auto untracked = git({"-C", root, "ls-files", "-z", "--others", "--exclude-standard"});
  const auto tracked = git({"-C", root, "ls-files", "-z"});
  if (!differing || !untracked || !tracked)
    return all(names,
               fmt::format("git does not know the revision '{}' (a shallow clone?)", revision));

  Strings changed = paths(*differing + *untracked);
  Strings results;
  for (const char* name :
       {"run.json", "results.jsonl", kMeasurementsFile, kJunitFile, kPageFile, kCsvFile}) {
    if (!out.empty()) results.push_back(fs::relative(fs::absolute(out / name), root));
  }
  std::erase_if(changed,
                [&](const auto& file) { return is_inert(file) || contains(results, file); });
  return pick(names, Repository(root, paths(*tracked + *differing + *untracked)), changed);
}

}  // namespace attncheck

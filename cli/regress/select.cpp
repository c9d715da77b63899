// Finds the regressions that the arguments name: embedded ones, files and folders.
#include <filesystem>
#include <set>

#include "cli/regress/regression.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

std::vector<Regression> bundled_regressions() {
  const std::vector<std::pair<std::string, std::string>> files{
#include "regressions.inc"
  };
  std::vector<Regression> all;
  for (const auto& [name, text] : files) {
    Regression& regression = all.emplace_back(parse_regression(name, text));
    regression.locator = regression.name;
  }
  return all;
}

std::set<fs::path> files_in(const fs::path& folder) {
  std::set<fs::path> files;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const fs::path& path = entry.path();
    // Editors and archivers leave hidden files of the same name beside the real ones.
    if (path.extension() == ".toml" && path.filename().string()[0] != '.') files.insert(path);
  }
  if (error) throw UsageError("cannot read " + folder.string() + ": " + error.message());
  if (files.empty()) throw UsageError(folder.string() + " holds no .toml file");
  return files;
}

}  // namespace

std::vector<Regression> select_regressions(const std::vector<std::string>& words) {
  auto bundled = bundled_regressions();
  if (words.empty()) return bundled;
  const auto names = names_of(bundled);
  std::vector<Regression> selected;
  const auto read = [&](const std::string& path) {
    selected.push_back(parse_regression(path, join(read_lines(path), "\n")));
  };
  for (const auto& word : words) {
    std::error_code not_there;
    const bool is_path = word.ends_with(".toml") || word.find('/') != std::string::npos ||
                         (!contains(names, word) && fs::exists(word, not_there));
    if (!is_path) {
      selected.push_back(find_named(bundled, "regression", word));
    } else if (fs::is_directory(word, not_there)) {
      std::ranges::for_each(files_in(word), read);
    } else {
      read(word);
    }
  }
  return selected;
}

}  // namespace attncheck

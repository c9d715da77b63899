// Finds the files of a repository that a kernel is made from. It errs towards too many.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace attncheck {

struct Repository {
  Repository(std::filesystem::path root, const std::vector<std::string>& files);

  // Whether git would show a change to this file, and to its target if it is a link.
  [[nodiscard]] bool watches(const std::filesystem::path& file) const;

  std::filesystem::path root;
  std::set<std::string> watched;  // paths from the root
  // Paths from the root, by their last part. A package's __init__.py goes by "PACKAGE.py".
  std::map<std::string, std::set<std::string>> named;
};

struct Sources {
  std::set<std::string> files;
  std::string doubt;  // why there may be more
  bool python = false;
};

// `kernel` is its name on the command line.
Sources find_sources(const std::string& kernel, const Repository& repository);

}  // namespace attncheck

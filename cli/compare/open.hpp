// Opens the tensor files of one command, whatever their formats.
#pragma once

#include <filesystem>

#include "fixtures/files/stored.hpp"

namespace attncheck {

// Archives are unpacked into a temporary folder, which lives as long as this does.
class OpenFiles {
 public:
  OpenFiles() = default;
  OpenFiles(const OpenFiles&) = delete;
  OpenFiles& operator=(const OpenFiles&) = delete;
  ~OpenFiles();

  // A path, or NAME=PATH for a file of one tensor. Throws UsageError and EnvironmentError.
  void add(const std::string& word);

  TensorFile contents;
  std::vector<std::filesystem::path> paths;

 private:
  TensorFile open(const std::filesystem::path& path);
  TensorFile unpack(const std::filesystem::path& path);

  std::vector<std::filesystem::path> folders_;
};

}  // namespace attncheck

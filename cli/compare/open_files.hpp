// Opens the tensor files of one command, whatever their formats.
#pragma once

#include <filesystem>

#include "fixtures/files/tensor_file.hpp"
#include "harness/channel.hpp"

namespace attncheck {

// An entry of a file that is no tensor: a number, a flag, a word or a tuple, as in "(127, 0)".
struct SavedValue {
  std::string name;
  std::string text;
};

// Archives are unpacked into files in memory, which have no name and so cannot be left behind.
class OpenFiles {
 public:
  // A path, or NAME=PATH for a file of one entry. Throws UsageError and EnvironmentError.
  void add(const std::string& word);

  std::vector<FileTensor> tensors;
  std::vector<SavedValue> values;
  std::vector<std::filesystem::path> paths;

 private:
  TensorFile open(const std::filesystem::path& path);
  TensorFile unpack(const std::filesystem::path& path);

  std::vector<Fd> unpacked_;
};

}  // namespace attncheck

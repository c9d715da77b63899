// Reads safetensors and .npy files directly, and has Python unpack .npz and .pt archives.
#include "cli/compare/open.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <cstdlib>

#include "cli/compare/names.hpp"
#include "cli/compare/scripts.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "properties/arena.hpp"
#include "properties/process.hpp"
#include "properties/python.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr double kMostUnpackingSeconds = 3600;

}  // namespace

OpenFiles::~OpenFiles() {
  std::error_code ignored;
  for (const auto& folder : folders_) fs::remove_all(folder, ignored);
}

void OpenFiles::add(const std::string& word) {
  std::error_code ignored;
  const size_t equals = fs::exists(word, ignored) ? std::string::npos : word.find('=');
  const std::string path = equals == std::string::npos ? word : word.substr(equals + 1);
  if (!fs::is_regular_file(path, ignored)) {
    throw UsageError(word + (fs::exists(path, ignored) ? " is not a file" : " does not exist"));
  }
  try {
    TensorFile file = open(path);
    if (equals != std::string::npos) {
      if (file.tensors.size() != 1) throw UsageError("NAME=FILE needs a file of one tensor");
      file.tensors[0].name = word.substr(0, equals);
    }
    contents.tensors.insert(contents.tensors.end(), file.tensors.begin(), file.tensors.end());
    contents.metadata.merge(file.metadata);
    paths.emplace_back(path);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", path, error.what()));
  }
}

TensorFile OpenFiles::open(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  if (extension == ".safetensors") return open_safetensors(path);
  if (extension == ".npy") return {.tensors = {open_npy(path)}};
  if (contains({".npz", ".pt", ".pth"}, extension)) return unpack(path);
  throw unknown_name("file type", extension, {".safetensors", ".npy", ".npz", ".pt", ".pth"});
}

TensorFile OpenFiles::unpack(const fs::path& path) {
  std::string folder = fs::temp_directory_path() / "attncheck-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) throw EnvironmentError("cannot make the folder " + folder);
  folders_.emplace_back(folder);
  // Like -P of newer Pythons: a torch.py or json.py beside the user's dump is not ours to run.
  const std::string script =
      "import sys; sys.path = [p for p in sys.path if p]\n" + scripts().at("_pt");
  Process python({python_interpreter(), "-c", script, path, folder,
                  fmt::format("{:.0f}", memory_available() / 2)});
  if (const int status = python.stop(kMostUnpackingSeconds); status != 0) {
    const std::string said = join(split(python.output(), "\n"), "\n");
    if (WIFEXITED(status) && WEXITSTATUS(status) == 2) throw UsageError(said);
    throw EnvironmentError(fmt::format("{}: {}", path.string(),
                                       said.empty() ? "Python " + describe_status(status) : said));
  }
  TensorFile all;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") return open_safetensors(entry.path());
    if (!entry.is_regular_file()) continue;
    all.tensors.push_back(open_npy(entry.path()));
    all.tensors.back().name = entry.path().lexically_relative(folder).replace_extension();
  }
  return all;
}

}  // namespace attncheck

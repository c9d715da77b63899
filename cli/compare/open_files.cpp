// Reads safetensors and .npy files directly, and has Python unpack .npz and .pt archives.
#include "cli/compare/open_files.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>

#include "cli/compare/names.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/text.hpp"
#include "harness/arena.hpp"
#include "harness/process.hpp"
#include "harness/python.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

const std::map<std::string, std::string> kUnpacker{
#include "unpacker.inc"
};

// Only a Python that hangs takes this long: an archive must fit in half of the memory.
constexpr double kMostUnpackingSeconds = 3600;

constexpr std::string_view kLfsPointer = "version https://git-lfs";

// Text and Python objects, such as None or a dictionary.
bool needs_python(const FileTensor& npy) {
  return npy.type.starts_with("NumPy's ") && npy.type.find_first_of("USO") != std::string::npos;
}

}  // namespace

void OpenFiles::add(const std::string& word) {
  std::error_code ignored;
  const size_t equals = fs::exists(word, ignored) ? std::string::npos : word.find('=');
  const std::string path = equals == std::string::npos ? word : word.substr(equals + 1);
  if (!fs::is_regular_file(path, ignored)) {
    throw UsageError(word + (fs::exists(path, ignored) ? " is not a file" : " does not exist"));
  }
  try {
    TensorFile file = open(path);
    const bool renamed = equals != std::string::npos;
    // Beside a tensor, the name is the tensor's and not that of its metadata.
    if (renamed && (file.tensors.empty() ? file.metadata.size() : file.tensors.size()) != 1) {
      throw UsageError("NAME=FILE needs a file of one tensor; --use NAME=ENTRY names one of many");
    }
    if (renamed && !file.tensors.empty()) file.tensors[0].name = word.substr(0, equals);
    tensors.insert(tensors.end(), file.tensors.begin(), file.tensors.end());
    for (const auto& [name, text] : file.metadata) {
      // The safetensors libraries note their framework under this key.
      if (name == "format" && contains({"pt", "np", "tf", "flax", "mlx"}, text)) continue;
      values.push_back({renamed && file.tensors.empty() ? word.substr(0, equals) : name, text});
    }
    paths.emplace_back(path);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", path, error.what()));
  }
}

TensorFile OpenFiles::open(const fs::path& path) {
  const std::string head =
      read_bytes(path, 0, int64_t(std::min<uintmax_t>(fs::file_size(path), kLfsPointer.size())));
  if (head == kLfsPointer) {
    throw UsageError("it is a Git LFS pointer, not the file itself: run git lfs pull");
  }
  // The contents come before the extension, since torch.save takes any name.
  if (head.starts_with("PK\x03\x04")) return unpack(path);
  const std::string extension = lower_case(path.extension());
  if (head.starts_with("\x93NUMPY") || extension == ".npy") {
    const FileTensor tensor = open_npy(path);
    return needs_python(tensor) ? unpack(path) : TensorFile{.tensors = {tensor}};
  }
  constexpr size_t kHeaderStart = 8;  // of a safetensors file
  if (head.find('{', kHeaderStart) == kHeaderStart || extension == ".safetensors") {
    return open_safetensors(path);
  }
  if (contains({".npz", ".pt", ".pth"}, extension)) return unpack(path);
  throw unknown_name("file type", extension, {".safetensors", ".npy", ".npz", ".pt", ".pth"});
}

TensorFile OpenFiles::unpack(const fs::path& path) {
  const int file =
      unpacked_.emplace_back(memfd_create("attncheck-unpacked", MFD_CLOEXEC), "memfd_create").get();
  // Like -P of newer Pythons: a torch.py or json.py beside the user's dump is not ours to run.
  const std::string script =
      "import sys; sys.path = [p for p in sys.path if p]\n" + kUnpacker.at("_tensor_files.py");
  Process python(
      {python_interpreter(), "-c", script, path, fmt::format("{:.0f}", memory_available() / 2)});
  python.channel().send("", file);
  if (const int status = python.stop(kMostUnpackingSeconds); status != 0) {
    const std::string said = join(split(python.output(), "\n"), "\n");
    if (WIFEXITED(status) && WEXITSTATUS(status) == 2) throw UsageError(said);
    throw EnvironmentError(fmt::format("{}: {}", path.string(),
                                       said.empty() ? "Python " + describe_status(status) : said));
  }
  TensorFile all = open_safetensors(fmt::format("/proc/self/fd/{}", file));
  for (FileTensor& tensor : all.tensors) {
    if (tensor.type != "NPY") continue;
    const std::string name = tensor.name;
    tensor = open_npy(tensor.path, tensor.start);
    tensor.name = name;
  }
  return all;
}

}  // namespace attncheck

// Reads the sections of a plugin that are loaded into memory.
#include "cli/gate/plugin_file.hpp"

#include <elf.h>
#include <fmt/core.h>

#include <cstring>
#include <filesystem>

#include "cli/common/checksum.hpp"
#include "fixtures/files/tensor_file.hpp"
#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// Symbol tables, debug information and the build ID are left out: they hold the names of the
// compiler's temporary files, which differ in each build. Without section headers, it is all bytes.
std::string loaded_bytes(const std::string& path) {
  std::string file = read_bytes(path);
  Elf64_Ehdr header{};
  if (file.size() < sizeof header) return file;
  std::memcpy(&header, file.data(), sizeof header);
  if (header.e_shnum == 0 || header.e_shoff > file.size() ||
      header.e_shnum > (file.size() - header.e_shoff) / sizeof(Elf64_Shdr))
    return file;
  std::string loaded;
  for (size_t i = 0; i < header.e_shnum; ++i) {
    Elf64_Shdr section{};
    std::memcpy(&section, file.data() + header.e_shoff + i * sizeof section, sizeof section);
    if ((section.sh_flags & SHF_ALLOC) == 0 || section.sh_type == SHT_NOTE) continue;
    loaded += fmt::format("{} {}", section.sh_addr, section.sh_size) + '\0';
    if (section.sh_type != SHT_NOBITS)
      loaded.append(file, std::min<size_t>(section.sh_offset, file.size()), section.sh_size);
  }
  return loaded;
}

bool is_runtime(const std::string& library) {
  return contains(
      {"ld-linux-x86-64", "ld-linux-aarch64", "libc", "libm", "libmvec", "libdl", "librt",
       "libpthread", "libgomp", "libgcc_s", "libstdc++", "libcuda", "libcudart"},
      library.substr(0, library.find(".so")));
}

}  // namespace

std::string plugin_path(const std::string& kernel) {
  if (kernel.ends_with(".so")) return kernel;
  const std::string file = kernel.substr(0, kernel.rfind(':'));
  return file.ends_with(".so") ? file : "";
}

std::string build_digest(const std::string& kernel) {
  const std::string path = plugin_path(kernel);
  return path.empty() ? "" : checksum({loaded_bytes(path)});
}

std::string loaded_code(const std::string& path) {
  const auto words = split(loaded_bytes(path), std::string_view("\0", 1));
  const std::string own_name = std::filesystem::path(path).filename();
  for (const std::string& word : words) {
    const bool is_library = word.ends_with(".so") || word.find(".so.") != word.npos;
    if (is_library && word != own_name && !is_runtime(word)) return printable(word);
    if (word.ends_with(".cubin") || word.ends_with(".ptx") || word.ends_with(".fatbin"))
      return printable(word);
  }
  // CUDA's static runtime calls dlopen for the driver.
  const bool opens = contains(words, "dlopen") && !contains(words, "libcuda.so.1");
  return opens ? "a library with dlopen" : "";
}

}  // namespace attncheck

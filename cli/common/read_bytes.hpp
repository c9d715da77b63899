// Reads a whole file as it is.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>

namespace attncheck {

// Empty for a file that does not exist.
inline std::string bytes_of(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

}  // namespace attncheck

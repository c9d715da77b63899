// Makes and checks seals.
#include "cli/compare/seal.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "cli/common/checksum.hpp"
#include "fixtures/errors.hpp"
#include "fixtures/files/tensor_file.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// A seal lies within this many bytes of the start, so a model's weights are refused unread.
constexpr int64_t kSealedHead = 1 << 16;

std::string label(const std::string& command) {
  return "written by attncheck " + command + ", checksum ";
}

// Of all but the seal's own digits.
std::string checksum_around(std::string_view bytes, size_t digits_at) {
  return checksum({bytes.substr(0, digits_at), bytes.substr(digits_at + kChecksumDigits)});
}

}  // namespace

std::string blank_seal(const std::string& command) {
  return label(command) + std::string(kChecksumDigits, '0');
}

std::string sealed(std::string bytes, const std::string& command) {
  const size_t at = bytes.find(blank_seal(command)) + label(command).size();
  bytes.replace(at, kChecksumDigits, checksum_around(bytes, at));
  return bytes;
}

void require_replaceable(const std::string& path, const std::string& command) {
  const auto refusal = [&](const std::string& cause) {
    return UsageError(
        fmt::format("--dump would replace {}, which {}: choose another name, or remove that file",
                    path, cause));
  };
  std::error_code absent;
  const auto status = fs::symlink_status(path, absent);
  if (!fs::exists(status)) return;
  if (!fs::is_regular_file(status)) throw refusal("is no plain file");
  const auto size = int64_t(fs::file_size(path));
  if (size == 0) return;  // as mktemp leaves it
  const std::string head = read_bytes(path, 0, std::min(size, kSealedHead));
  const size_t found = head.find(label(command));
  const size_t at = found + label(command).size();
  if (found == std::string::npos || at + kChecksumDigits > head.size()) {
    throw refusal("does not have the mark of attncheck " + command);
  }
  if (head.substr(at, kChecksumDigits) != checksum_around(read_bytes(path, 0, size), at)) {
    throw refusal("was changed after attncheck wrote it");
  }
}

}  // namespace attncheck

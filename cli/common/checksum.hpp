// A checksum that shows edits. It is no defence against forgery.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace attncheck {

inline constexpr size_t kChecksumDigits = 16;

// 64-bit FNV-1a of the parts, one after the other, in hexadecimal. Baselines and dumps store it, so
// it must be the same in every release.
inline std::string checksum(std::initializer_list<std::string_view> parts) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const std::string_view part : parts) {
    for (const unsigned char byte : part) hash = (hash ^ byte) * 0x100000001b3;
  }
  return fmt::format("{:0{}x}", hash, kChecksumDigits);
}

}  // namespace attncheck

// Parses the JSON of a file that a user may have changed.
#pragma once

#include <nlohmann/json.hpp>

#include "fixtures/errors.hpp"

namespace attncheck {

// Copying or printing a value takes stack for each level. Result files have six levels at most.
inline constexpr int kDeepestJson = 64;

// Throws UsageError for a text that is nested too deeply, and the parser's own exceptions.
inline nlohmann::json parse_json(const std::string& text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\';
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kDeepestJson) {
      throw UsageError("it is nested more than " + std::to_string(kDeepestJson) + " levels deep");
    }
  }
  return nlohmann::json::parse(text);
}

}  // namespace attncheck

// Reads TOML with messages that name the line, and finds its comments.
#include "cli/common/read_toml.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "fixtures/text.hpp"

namespace attncheck {
namespace {

// The parser takes stack for each part, and limits only the nesting of values. Our keys have two.
constexpr int kMostKeyParts = 16;

// The position after the string that starts at `start`.
size_t end_of_string(const std::string& text, size_t start) {
  const char quote = text[start];
  const std::string triple(3, quote);
  const bool multiline = text.compare(start, 3, triple) == 0;
  for (size_t i = start + (multiline ? 3 : 1); i < text.size(); ++i) {
    if (quote == '"' && text[i] == '\\') {
      ++i;
    } else if (multiline && text.compare(i, 3, triple) == 0) {
      // Quotes just before the closing three belong to the string.
      return std::min(text.find_first_not_of(quote, i), text.size());
    } else if (!multiline && (text[i] == quote || text[i] == '\n')) {
      return i + 1;
    }
  }
  return text.size();
}

// The text with each character of a string as '"', and each of a comment as '#'. Line ends stay.
std::string outline(const std::string& text) {
  std::string outlined = text;
  for (size_t i = 0; i < text.size();) {
    const bool comment = text[i] == '#';
    if (!comment && text[i] != '"' && text[i] != '\'') {
      ++i;
      continue;
    }
    const size_t end = comment ? std::min(text.find('\n', i), text.size()) : end_of_string(text, i);
    for (; i < end; ++i) {
      if (text[i] != '\n') outlined[i] = comment ? '#' : '"';
    }
  }
  return outlined;
}

}  // namespace

Misread::Misread(const toml::node& node, const std::string& cause)
    : UsageError(fmt::format("{}:{}: {}", *node.source().path, node.source().begin.line, cause)) {}

toml::table parse_toml(const std::string& path, const std::string& text) try {
  int line = 1;
  int parts = 1;
  for (const char c : outline(text)) {
    line += c == '\n';
    if (c == '\n' || c == '=' || c == ',') parts = 1;
    if (c == '.' && ++parts > kMostKeyParts) {
      throw UsageError(
          fmt::format("{}:{}: a key has more than {} dotted parts", path, line, kMostKeyParts));
    }
  }
  return toml::parse(text, path);
} catch (const toml::parse_error& error) {
  throw UsageError(fmt::format("{}:{}: {}", path, error.source().begin.line, error.description()));
}

void allow_only(const toml::table& table, const std::vector<std::string>& keys) {
  for (const auto& [key, value] : table) {
    if (!contains(keys, key.str()))
      throw Misread(value, unknown_name("key", key.str(), keys).what());
  }
}

const toml::array& list_of(const toml::table& table, const char* key, const char* kind) {
  static const toml::array none;
  const toml::node* node = table.get(key);
  if (node && !node->is_array()) throw Misread(*node, fmt::format("{} must be {}", key, kind));
  return node ? *node->as_array() : none;
}

std::string in_quotes(const std::string& text) {
  std::ostringstream stream;
  stream << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return stream.str();
}

std::vector<TomlLine> split_comments(const std::string& text) {
  const std::string outlined = outline(text);
  std::vector<TomlLine> lines;
  for (size_t start = 0; start <= text.size();) {
    const size_t length = std::min(text.find('\n', start), text.size()) - start;
    const std::string line = outlined.substr(start, length);
    const size_t code = line.ends_with('#') ? line.find_last_not_of(" \t#") + 1 : length;
    lines.push_back({text.substr(start, code), text.substr(start + code, length - code)});
    start += length + 1;
  }
  return lines;
}

}  // namespace attncheck

// What baselines and regression files need of TOML beyond the parser.
#pragma once

#include <toml++/toml.h>

#include <string>
#include <vector>

#include "fixtures/errors.hpp"

namespace attncheck {

// A mistake in a file, with the file's name and the node's line.
struct Misread : UsageError {
  Misread(const toml::node& node, const std::string& cause);
};

// Throws UsageError, with `path` and the line. All functions below throw Misread.
toml::table parse_toml(const std::string& path, const std::string& text);

// Returns read(), and blames the node for a UsageError of that.
auto read_at(const toml::node& node, const auto& read) try {
  return read();
} catch (const Misread&) {
  throw;
} catch (const UsageError& error) {
  throw Misread(node, error.what());
}

void allow_only(const toml::table& table, const std::vector<std::string>& keys);

// `kind` is what a message calls T, as in "a string".
template <class T>
T value_of(const toml::table& table, const char* key, const char* kind, T fallback = {}) {
  const toml::node* node = table.get(key);
  if (node == nullptr) return fallback;
  if (!node->is<T>()) throw Misread(*node, std::string(key) + " must be " + kind);
  return node->as<T>()->get();
}

// Empty where the key is left out.
const toml::array& list_of(const toml::table& table, const char* key, const char* kind);

// The text as a TOML string.
std::string in_quotes(const std::string& text);

struct TomlLine {
  std::string code;
  std::string comment;  // with the blanks before its '#'
};

// The parser drops comments.
std::vector<TomlLine> split_comments(const std::string& text);

}  // namespace attncheck

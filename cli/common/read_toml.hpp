// What baselines and regression files need of TOML beyond the parser.
#pragma once

#include <toml++/toml.h>

#include <string>
#include <vector>

namespace attncheck {

// Like toml::parse, but a key with too many dotted parts is a toml::parse_error too.
toml::table parse_toml(const std::string& text);

struct TomlLine {
  std::string code;
  std::string comment;  // with the blanks before its '#'
};

// The parser drops comments.
std::vector<TomlLine> split_comments(const std::string& text);

}  // namespace attncheck

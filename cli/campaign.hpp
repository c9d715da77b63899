// attncheck campaign, which lives in the Python package, as Ray does.
#pragma once

#include "cli/command.hpp"

namespace attncheck {

// Its line in the help. It has no flags here, and never runs: the package parses them.
inline Command campaign_command() {
  return {.name = "campaign", .summary = "Run one long verify in shards on a Ray cluster"};
}

// Replaces this process. Throws EnvironmentError.
[[noreturn]] void become_campaign(const std::vector<std::string>& arguments);

}  // namespace attncheck

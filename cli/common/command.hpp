// A subcommand and its flags. Only main.cpp includes CLI11, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace attncheck {

struct Flag {
  std::string name;  // "--seed", or a bare word for a positional argument
  std::variant<bool*, int64_t*, std::string*, std::vector<std::string>*> target;
  std::string help;
  int64_t least = 0;  // of a number
};

struct Command {
  std::string name;
  std::string summary;  // empty: not listed
  std::vector<Flag> flags;
  // Gets the command line, and returns the exit status. Owns what the flags point to.
  std::function<int(const std::string& command_line)> run;
};

Command list_command();
Command verify_command();
Command repro_command();
Command compare_command();
Command reference_command();
Command regress_command();
Command faults_command();
Command report_command();
Command gate_command();
Command bench_command();
Command campaign_command();

}  // namespace attncheck

// Parses the command line, and runs the subcommand that it names.
#pragma once

namespace attncheck {

inline constexpr int kBadUsage = 2;

// Returns the exit status. Throws UsageError, and whatever the subcommand throws.
int run_command_line(int argc, char** argv);

}  // namespace attncheck

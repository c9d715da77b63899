// What other commands do with saved tensors.
#pragma once

#include "cli/commands.hpp"

namespace attncheck {

// `repro` on a dump: runs the kernels on its inputs, whatever outputs it holds.
int repro_dump(const ReproArguments& arguments, const std::string& command_line);

// The hidden subcommand `watch`: judges the calls that Python's `attncheck.watch` sends over the
// standard input, until that is closed.
int run_watch(KernelArguments& arguments, const std::string& command_line);

}  // namespace attncheck

// Guards the folder that --out names, for every command. docs/results.md gives the rules.
#pragma once

#include <filesystem>
#include <functional>

#include "harness/kernel.hpp"

namespace attncheck {

struct KernelArguments;

// Calls `run`, the subcommand `command`, which finds the folder locked and free of any file that it
// must not replace. `folder` and `shard` are empty where their flags were not given. Throws
// UsageError if it cannot have the folder.
int run_in_out_folder(const std::filesystem::path& folder, const std::string& command,
                      const std::string& shard, const std::string& command_line,
                      const std::function<int()>& run);

// Like arguments.kernels(), but lets run_in_out_folder tell a kernel that does not load, which
// ends an earlier pass in the folder, from a mistyped flag, which does not.
std::vector<Kernel> load_kernels(const KernelArguments& arguments, size_t kept_workers = 0);

}  // namespace attncheck

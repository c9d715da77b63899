// Guards the folder that --out names, for every command. docs/results.md gives the rules.
#pragma once

#include "cli/common/command.hpp"
#include "harness/kernel.hpp"

namespace attncheck {

struct KernelArguments;

// The subfolder that keeps a folder's earlier runs, each under a number.
inline constexpr const char* kEarlierFolder = "earlier";

// Runs a command whose flags have been read. If it has --out, the command finds that folder locked,
// and free of any file that it must not replace. Throws UsageError if it cannot have the folder.
int run_in_out_folder(const Command& command, const std::string& command_line);

// Like arguments.kernels(), but lets run_in_out_folder tell a kernel that does not load, which
// ends an earlier pass in the folder, from a mistyped flag, which does not.
std::vector<Kernel> load_kernels(const KernelArguments& arguments, bool keep_worker = false);

}  // namespace attncheck

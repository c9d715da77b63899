// Writes what the reference expects, and dumps that are fit to attach to a bug report.
#pragma once

#include "cli/compare/saved_call.hpp"
#include "harness/kernel.hpp"

namespace attncheck {

// The name under which `reference` writes to the standard output.
inline constexpr const char* kStandardOutput = "-";

// Throws UsageError unless it names a .safetensors file that is none of `sources`, and that the
// subcommand may write, with its script if it writes one.
void require_dump_path(const std::string& path, const std::string& command = "repro",
                       const std::vector<std::filesystem::path>& sources = {});

// Writes NAME.want and NAME.bound in fp64 for every output, each in the order that `layout` gives.
void write_reference(const std::string& path, const Dump& dump, const Layout& layout,
                     const std::string& profile, int threads);

// Writes the call with its reference, and a PyTorch script beside it. Returns lines to print.
// `findings` are those of the check that the dump is to show.
std::string write_dump(const std::string& path, const Dump& dump, const Kernel& kernel, int threads,
                       const std::vector<Finding>& findings = {},
                       const std::string& command = "repro");

}  // namespace attncheck

// Turns a failure into a regression file.
#pragma once

#include <filesystem>

#include "runner/diagnose/triage.hpp"

namespace attncheck {

// regressions/NAME.toml, or NAME itself if it ends in .toml. Throws UsageError if the file exists,
// so that a command can refuse before it runs anything.
std::filesystem::path new_regression_path(const std::string& name);

// Makes the file, and its folder. Throws UsageError, and never replaces a file.
void save_regression(const std::filesystem::path& path, const Setting& setting,
                     const Failure& failure);

}  // namespace attncheck
